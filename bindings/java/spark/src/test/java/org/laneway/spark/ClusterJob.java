package org.laneway.spark;

import static org.laneway.spark.Cluster.check;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.util.CollectionAccumulator;
import scala.Tuple2;

/**
 * Runs the same queries with Spark's default shuffle and then with Laneway's, each time on a new
 * cluster. The arguments name the runs, and each check that holds prints a line with "ok".
 */
public final class ClusterJob {
    private ClusterJob() {}

    /** Takes any of shm and tcp. */
    public static void main(String[] runs) throws Exception {
        Map<String, Object> expected;
        try (Cluster cluster = new Cluster(conf("default"))) {
            expected = queries(cluster);
            expected.put("checksums", checksums(randomRows(cluster, null), 0));
            check(cluster.figures().get("FETCHED_BYTES") == 0, "Laneway is off by default");
        }
        for (String run : runs) {
            carries(run, expected);
        }
    }

    private static SparkConf conf(String name) {
        return Cluster.conf(name)
            .set("spark.executor.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
            .set("spark.reducer.maxSizeInFlight", "2m")
            .set("spark.shuffle.io.maxRetries", "1")
            .set("spark.shuffle.io.retryWait", "1s")
            .set("spark.sql.shuffle.partitions", "100")
            .set("spark.sql.autoBroadcastJoinThreshold", "-1");
    }

    private static SparkConf authenticated(SparkConf conf) {
        return conf.set("spark.authenticate", "true").set("spark.authenticate.secret", "test");
    }

    /** The shm run takes the manager, and the tcp run the plug-in with less usual settings. */
    private static void carries(String transport, Map<String, Object> expected) throws Exception {
        boolean asPlugin = transport.equals("tcp");
        SparkConf conf = Cluster.withLaneway(conf(transport), transport, asPlugin);
        if (asPlugin) {
            authenticated(conf).set("spark.io.compression.codec", "zstd")
                .set("spark.network.maxRemoteBlockSizeFetchToMem", "20k");
        } else if (org.apache.spark.package$.MODULE$.SPARK_VERSION().startsWith("3.")) {
            conf.set("spark.executor.extraClassPath", LanewayPlugin.class.getProtectionDomain()
                .getCodeSource().getLocation().toURI().getPath());
        }
        try (Cluster cluster = new Cluster(conf)) {
            TaskTotals metrics = new TaskTotals();
            cluster.spark.sc().addSparkListener(metrics);
            queries(cluster).forEach((name, result) -> {
                check(result.equals(expected.get(name)), name + " gives the default's result");
                ok(transport, name);
            });

            cluster.spark.sc().listenerBus().waitUntilEmpty();
            long bytes = metrics.remoteBytes.get();
            long blocks = metrics.remoteBlocks.get();
            Map<String, Long> figures = cluster.checkCarried(transport, bytes);
            check(bytes > 500_000 && figures.get("FETCHED_BYTES") == bytes
                  && figures.get("FETCHED_BLOCKS") == blocks,
                  "Laneway fetched the " + bytes + " bytes in " + blocks + " blocks: " + figures);
            // One map task of the join alone writes 100 blocks.
            check(blocks < 100, "adaptive execution fetched ranges, not " + blocks + " blocks");
            check(asPlugin == metrics.remoteBytesToDisk.get() > 0, "large fetches go to disk");
            ok(transport, "counters " + new TreeMap<>(figures));

            if (!asPlugin) {
                check(figures.get("BUFFER_BYTES") > 0, "buffers are pooled");
                cluster.removeShuffle(0);
                check(cluster.figures().get("BUFFER_BYTES") == 0, "unregistering frees buffers");
                ok(transport, "unregister");
            }

            check(checksumsWithAKill(cluster).equals(expected.get("checksums")),
                  "the result is right after a kill");
            cluster.spark.sc().listenerBus().waitUntilEmpty();
            check(metrics.fetchFailures.get() > 0, "the kill became a fetch failure");
            ok(transport, "kill");
        }
    }

    private static void ok(String run, String what) {
        System.out.println("ok " + run + " " + what);
    }

    private static Map<String, Object> queries(Cluster cluster) throws Exception {
        // Both executors are up before any map task is placed.
        cluster.onEach(() -> 0);
        Map<String, Object> results = new LinkedHashMap<>();
        results.put("group-by", groupBy(cluster));
        results.put("sort", pairs(cluster).mapToPair(pair -> new Tuple2<>(pair._2(), pair._1()))
            .sortByKey(true, 4).keys().collect());
        SparkSession sql = SparkSession.builder().getOrCreate();
        results.put("join", sql.sql("""
            SELECT a.id, b.hash FROM range(0, 40000, 1, 4) a
            JOIN (SELECT id * 3 AS id, md5(string(id)) AS hash FROM range(0, 20000, 1, 4)) b
            ON a.id = b.id""").collectAsList().stream().map(Object::toString).sorted().toList());
        return results;
    }

    private static JavaRDD<Integer> seeds(Cluster cluster) {
        return cluster.spark.parallelize(IntStream.range(0, 8).boxed().toList(), 8);
    }

    /** The even keys leave half of the blocks empty. */
    private static JavaPairRDD<Integer, Long> pairs(Cluster cluster) {
        return seeds(cluster).flatMapToPair(seed -> new Random(seed).longs(6000)
            .mapToObj(value -> new Tuple2<>(2 * Math.floorMod(value, 500), value)).iterator());
    }

    private static Map<Integer, List<Long>> groupBy(Cluster cluster) {
        Map<Integer, List<Long>> groups = new TreeMap<>();
        for (Tuple2<Integer, Iterable<Long>> group : pairs(cluster).groupByKey(4).collect()) {
            List<Long> values = new ArrayList<>();
            group._2().forEach(values::add);
            Collections.sort(values);
            groups.put(group._1(), values);
        }
        return groups;
    }

    /** Blocks so large that a reducer fetches one at a time. */
    private static JavaPairRDD<Integer, byte[]> randomRows(Cluster cluster,
                                                           CollectionAccumulator<Long> writers) {
        return seeds(cluster).flatMapToPair(seed -> {
            if (writers != null) {
                writers.add(ProcessHandle.current().pid());
            }
            Random random = new Random(seed);
            return IntStream.range(0, 48).mapToObj(row -> {
                byte[] bytes = new byte[100_000];
                random.nextBytes(bytes);
                return new Tuple2<>(48 * seed + row, bytes);
            }).iterator();
        }).partitionBy(new HashPartitioner(4));
    }

    /** A reducer that has read its first row kills the victim, unless it runs there or is 0. */
    private static Map<Integer, Integer> checksums(JavaPairRDD<Integer, byte[]> rows, long victim) {
        return new TreeMap<>(rows.mapValues(bytes -> {
            if (victim != 0 && victim != ProcessHandle.current().pid()) {
                ProcessHandle.of(victim).ifPresent(executor -> {
                    executor.destroyForcibly();
                    executor.onExit().join();
                });
            }
            return Arrays.hashCode(bytes);
        }).collectAsMap());
    }

    private static Map<Integer, Integer> checksumsWithAKill(Cluster cluster) {
        CollectionAccumulator<Long> writers = cluster.spark.sc().collectionAccumulator();
        JavaPairRDD<Integer, byte[]> rows = randomRows(cluster, writers);
        rows.take(1);
        List<Long> pids = writers.value();
        long busiest = Collections.max(
            pids, (a, b) -> Collections.frequency(pids, a) - Collections.frequency(pids, b));
        return checksums(rows, busiest);
    }
}
