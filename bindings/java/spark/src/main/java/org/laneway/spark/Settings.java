package org.laneway.spark;

import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import org.apache.spark.SparkConf;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import scala.Tuple2;

/** What Spark's configuration means for the shuffle. */
final class Settings {
    static final String THREADS = "spark.laneway.threads";
    static final String CONNECT_WAIT = "spark.laneway.connectWait";
    static final String SILENCE_TIMEOUT = "spark.laneway.silenceTimeout";
    static final int MAX_THREADS = 64;

    private static final String AES = "spark.network.crypto.enabled";
    private static final String SASL = "spark.authenticate.enableSaslEncryption";
    private static final String SSL = "spark.ssl.rpc.enabled";
    private static final int CORES_PER_THREAD = 4;
    /** As for Spark's own transport. */
    private static final int MAX_DEFAULT_THREADS = 8;

    final String executorId;
    final TransportConf transportConf;
    /** For serving, and as many again for fetching. */
    final int threads;
    final long connectWaitMillis;
    final long silenceMillis;
    final boolean hasShuffleService;
    /** Laneway's settings, without {@code UCX_}. They override its environment. */
    final Map<String, String> library = new HashMap<>();

    /** Throws IllegalArgumentException, naming the setting, for a value that makes no sense. */
    Settings(SparkConf conf, String executorId) {
        this.executorId = executorId;
        Map<String, String> all = new HashMap<>();
        for (Tuple2<String, String> setting : conf.getAll()) {
            all.put(setting._1(), setting._2());
        }
        transportConf = new TransportConf("shuffle", new MapConfigProvider(all));
        threads = conf.getInt(THREADS, threadsFor(cores(conf)));
        if (threads < 1 || threads > MAX_THREADS) {
            throw new IllegalArgumentException(
                THREADS + " is " + threads + "; give a number from 1 to " + MAX_THREADS);
        }
        connectWaitMillis = millis(conf, CONNECT_WAIT, "2s");
        long silence = millis(conf, SILENCE_TIMEOUT, "15s");
        long sparkTimeout = transportConf.connectionTimeoutMs();
        silenceMillis = sparkTimeout > 0 ? Math.min(silence, sparkTimeout) : silence;
        hasShuffleService = conf.getBoolean("spark.shuffle.service.enabled", false);
        if (asksForEncryption(conf)) {
            library.put("ENCRYPT", "y");
        }
    }

    /**
     * Says why Laneway must stay off. A worker's address holds its key, so where encryption is
     * asked for, Spark must really encrypt the messages that carry addresses.
     */
    static Optional<String> findObstacle(SparkConf conf, String sparkVersion) {
        boolean byAuthentication = conf.getBoolean(AES, false) || conf.getBoolean(SASL, false);
        boolean bySsl = conf.getBoolean(SSL, false);
        if (!asksForEncryption(conf) || bySsl && !sparkVersion.startsWith("3.")
            || byAuthentication && conf.getBoolean("spark.authenticate", false)) {
            return Optional.empty();
        }
        String cause = byAuthentication
            ? (conf.getBoolean(AES, false) ? AES : SASL) + " needs spark.authenticate=true"
            : SSL + " needs Spark 4";
        return Optional.of(cause + ". As it is, Spark encrypts nothing, and Laneway's keys would"
            + " travel in the clear");
    }

    private static boolean asksForEncryption(SparkConf conf) {
        return conf.getBoolean(AES, false) || conf.getBoolean(SASL, false)
            || conf.getBoolean(SSL, false);
    }

    /** Without the setting, a standalone executor takes its whole machine, and others one core. */
    private static int cores(SparkConf conf) {
        boolean isStandalone = conf.get("spark.master", "").startsWith("spark://");
        return conf.getInt("spark.executor.cores",
                           isStandalone ? Runtime.getRuntime().availableProcessors() : 1);
    }

    private static int threadsFor(int cores) {
        return Math.min(MAX_DEFAULT_THREADS, (cores + CORES_PER_THREAD - 1) / CORES_PER_THREAD);
    }

    /** A bare number means seconds, as in Spark's own network timeouts. */
    private static long millis(SparkConf conf, String key, String standard) {
        String text = conf.get(key, standard).trim();
        long millis = text.matches("\\d+") ? 1000 * conf.getTimeAsSeconds(key, standard)
            : conf.getTimeAsMs(key, standard);
        if (millis <= 0) {
            throw new IllegalArgumentException(
                key + " is " + text + "; give a positive time such as " + standard);
        }
        return millis;
    }
}
