package org.laneway.spark;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.Function0;
import org.laneway.Counters;

/** Two executor processes on this machine, for jobs that spark-submit starts. */
final class Cluster implements AutoCloseable {
    private static final List<String> COUNTERS =
        List.of("shm.rx_bytes", "cma.bytes", "mapped.bytes", "shm.file_bytes", "tcp.rx_bytes");

    final JavaSparkContext spark;

    Cluster(SparkConf conf) {
        spark = new JavaSparkContext(conf);
    }

    /** Spark's default shuffle, with every block of the other executor taken over the network. */
    static SparkConf conf(String name) {
        return new SparkConf().setAppName(name).setMaster("local-cluster[2,1,1024]")
            .set("spark.shuffle.readHostLocalDisk", "false")
            .set("spark.shuffle.reduceLocality.enabled", "false")
            .set("spark.scheduler.minRegisteredResourcesRatio", "1")
            .set("spark.scheduler.maxRegisteredResourcesWaitingTime", "300s")
            .set("spark.ui.enabled", "false")
            .set("spark.executorEnv.UCX_NET_DEVICES", "lo");
    }

    /** Turns Laneway on. Besides {@code --jars}, that takes one setting. */
    static SparkConf withLaneway(SparkConf conf, String transport, boolean asPlugin) {
        conf.set("spark.executorEnv.UCX_TLS", transport + ",self");
        return asPlugin ? conf.set("spark.plugins", LanewayPlugin.class.getName())
            : conf.set("spark.shuffle.manager", LanewayShuffleManager.class.getName());
    }

    static void check(boolean condition, String claim) {
        if (!condition) {
            throw new AssertionError("It is not so that " + claim);
        }
    }

    /** Runs a function on both executors, starting at the same time. */
    <T> List<T> onEach(Function0<T> function) throws IOException {
        String meeting = Files.createTempDirectory("meeting").toString();
        List<T> results = spark.parallelize(List.of(0, 1), 2).map(unused -> {
            Files.createFile(Path.of(meeting, SparkEnv.get().executorId()));
            for (int waited = 0; filesIn(meeting).size() < 2; waited++) {
                check(waited < 200_000, "the other executor runs a task");
                Thread.sleep(1);
            }
            return function.call();
        }).collect();
        for (Path file : filesIn(meeting)) {
            Files.delete(file);
        }
        Files.delete(Path.of(meeting));
        return results;
    }

    /** The shuffle's statistics and the library's counters, summed over the executors. */
    Map<String, Long> figures() throws IOException {
        Map<String, Long> sums = new HashMap<>();
        onEach(() -> {
            HashMap<String, Long> own = new HashMap<>();
            COUNTERS.forEach(name -> own.put(name, Counters.read(name)));
            for (ShuffleStatistics figure : ShuffleStatistics.values()) {
                own.put(figure.name(), figure.get());
            }
            return own;
        }).forEach(own -> own.forEach((name, value) -> sums.merge(name, value, Long::sum)));
        return sums;
    }

    /** Throws unless the transport carried at least so many bytes, and nothing else any. */
    Map<String, Long> checkCarried(String transport, long bytes) throws IOException {
        Map<String, Long> sums = figures();
        long tcp = sums.get("tcp.rx_bytes");
        long shm = sums.get("shm.rx_bytes") + sums.get("cma.bytes") + sums.get("mapped.bytes")
            + sums.get("shm.file_bytes");
        check(transport.equals("tcp") ? tcp >= bytes && shm == 0 : shm >= bytes && tcp == 0,
              transport + " carried " + bytes + " bytes: " + sums);
        check(sums.get("FALLBACK_BLOCKS") == 0, "no block was left to Spark: " + sums);
        return sums;
    }

    void removeShuffle(int id) {
        SparkEnv.get().blockManager().master().removeShuffle(id, true);
    }

    @Override
    public void close() {
        spark.stop();
    }

    private static List<Path> filesIn(String folder) throws IOException {
        try (Stream<Path> files = Files.list(Path.of(folder))) {
            return files.toList();
        }
    }
}
