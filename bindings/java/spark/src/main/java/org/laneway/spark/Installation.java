package org.laneway.spark;

import java.lang.reflect.Field;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import scala.Tuple2;

/**
 * Puts Laneway into the running Spark, of which a JVM has one at a time.
 *
 * <p>Spark's reader asks the block manager for the client that fetches remote blocks, and offers no
 * way to give it another. So that one field is replaced by reflection. In return, all else stays
 * Spark's own code, in every version: limits on bytes in flight, ranges, metrics, checksums, and
 * the handling of fetch failures.
 */
final class Installation {
    private static final Logger LOG = LoggerFactory.getLogger(Installation.class);

    private static SparkEnv startedFor;
    private static volatile Transport transport;

    private Installation() {}

    static synchronized void start() {
        SparkEnv env = SparkEnv.get();
        if (env == startedFor) {
            return;
        }
        startedFor = env;
        boolean isDriver = env.executorId().equals("driver");
        Optional<String> obstacle = findObstacle(env.conf());
        if (obstacle.isPresent()) {
            LOG.warn("Laneway is off, and Spark's own transport carries the shuffle: {}",
                     obstacle.get());
        } else if (isDriver) {
            AddressBook.serve(env.rpcEnv());
        } else {
            try {
                startExecutor(env);
                LOG.info("Laneway carries the shuffle of executor {}", env.executorId());
            } catch (Exception | LinkageError e) {
                stop();
                LOG.warn("Laneway could not start, so this executor uses Spark's own transport", e);
            }
        }
    }

    static synchronized void stop() {
        if (transport != null) {
            transport.close();
            transport = null;
            LOG.info("Laneway has stopped: {}", Arrays.stream(ShuffleStatistics.values())
                .map(figure -> figure + "=" + figure.get()).toList());
        }
    }

    static void freeIdleBuffers() {
        Transport running = transport;
        if (running != null) {
            running.freeIdleBuffers();
        }
    }

    /** Names a setting whose promise Laneway would break. */
    static Optional<String> findObstacle(SparkConf conf) {
        for (String key : new String[] {"spark.network.crypto.enabled", "spark.ssl.rpc.enabled",
                                        "spark.authenticate.enableSaslEncryption"}) {
            if (conf.getBoolean(key, false)) {
                return Optional.of(key + " is set, and Laneway does not encrypt");
            }
        }
        if (conf.getBoolean("spark.shuffle.service.enabled", false)) {
            return Optional.of("spark.shuffle.service.enabled is set, and the external service"
                + " does not run Laneway");
        }
        return Optional.empty();
    }

    private static void startExecutor(SparkEnv env) throws ReflectiveOperationException {
        BlockManager blocks = env.blockManager();
        Field client = BlockManager.class.getDeclaredField("blockStoreClient");
        client.setAccessible(true);

        Map<String, String> settings = new HashMap<>();
        for (Tuple2<String, String> setting : env.conf().getAll()) {
            settings.put(setting._1(), setting._2());
        }
        transport = new Transport(new TransportConf("shuffle", new MapConfigProvider(settings)),
                                  Map.of(), name -> blocks.getLocalBlockData(BlockId.apply(name)));
        AddressBook addresses = new AddressBook(env);
        client.set(blocks,
                   new LanewayClient(transport, addresses::find, blocks.blockStoreClient()));
        addresses.publish(env.executorId(), transport.address());
    }
}
