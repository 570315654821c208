package org.laneway.spark;

import static org.laneway.spark.Cluster.await;
import static org.laneway.spark.Cluster.check;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import org.apache.spark.ExecutorAllocationClient;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.rdd.RDD;
import org.apache.spark.scheduler.ExecutorDecommissionInfo;
import org.apache.spark.util.CollectionAccumulator;
import scala.Option;
import scala.Tuple2;
import scala.collection.Seq;

/**
 * One scenario on the cluster that {@code standalone} has started, which also gives the settings.
 * Laneway's figures are read from a sink of Spark's metrics system, as an operator would.
 */
public final class StandaloneJob {
    private static final String LANEWAY_PORTS = "40000-40099";
    private static final String QUEUE = " burst 64kb latency 50ms";

    private final Cluster cluster;
    private final TaskTotals totals = new TaskTotals();

    private StandaloneJob(Cluster cluster) throws Exception {
        this.cluster = cluster;
        // Every executor is up before any map task is placed.
        cluster.onEach(() -> 0);
        settle();
        cluster.spark.sc().addSparkListener(totals);
    }

    /** Takes the scenario's name. */
    public static void main(String[] arguments) throws Exception {
        SparkConf conf = Cluster.conf(arguments[0])
            .set("spark.executor.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
            .set("spark.executorEnv.UCX_TCP_PORT_RANGE", LANEWAY_PORTS)
            .set("spark.metrics.conf.executor.sink.jmx.class",
                 "org.apache.spark.metrics.sink.JmxSink")
            .set("spark.shuffle.compress", "false");
        if (!conf.contains("spark.shuffle.manager")) {
            conf.set("spark.plugins", LanewayPlugin.class.getName());
        }
        try (Cluster cluster = new Cluster(conf)) {
            StandaloneJob job = new StandaloneJob(cluster);
            String evidence = switch (arguments[0]) {
                case "plain" -> job.tapped(true, false);
                case "encrypted-files" -> job.tapped(false, false);
                case "encrypted" -> job.tapped(false, true);
                case "stands-aside" -> job.standsAside();
                case "service" -> job.executorRemoved();
                case "push" -> job.pushed();
                case "decommission" -> job.decommissioned();
                case "firewall" -> job.firewalled();
                case "stopped-reader" -> job.readerStopped();
                case "rail" -> job.railLost();
                case "containers" -> job.inContainers();
                default -> throw new IllegalArgumentException("No scenario " + arguments[0]);
            };
            job.settle();
            check(job.totals.failedTasks.get() == 0, "no task was retried");
            System.out.println("ok " + arguments[0] + ": " + evidence);
        }
    }

    private String tapped(boolean rowsShow, boolean encrypts) throws Exception {
        Path capture = Files.createTempFile("tap", ".pcap");
        Path log = Files.createTempFile("tap", ".log");
        Process tap = new ProcessBuilder("tcpdump", "-i", "any", "-B", "131072", "-Z", "root",
                                         "-U", "-w", capture.toString(), "not", "net", "127")
            .redirectError(log.toFile()).start();
        try {
            await("the tap listens", () -> Files.readString(log).contains("listening on"));
            shuffle(16);
            Map<String, Long> figures = checkCarried("tcp.rx_bytes");
            long bytes = totals.remoteBytes.get();
            long encrypted = figures.get("tcp.encrypted_rx_bytes");
            check(encrypts ? encrypted >= bytes : encrypted == 0, "it encrypts only when asked");
            await("the tap has seen the rows pass", () -> Files.size(capture) >= bytes);

            String seen = Files.readString(capture, StandardCharsets.ISO_8859_1);
            int rows = seen.split(new String(Rows.MARK, StandardCharsets.US_ASCII), -1).length - 1;
            check(rowsShow == rows > 0, "the tap saw " + (rowsShow ? "a" : "no") + " plain row");
            // It shows in the driver's answers, beside the workers' keys.
            String namespace = Files.readSymbolicLink(Path.of("/proc/self/ns/pid")).toString();
            check(encrypts != seen.contains(namespace),
                  "addresses are readable on the link just where Spark does not encrypt");
            return rows + " plain rows in " + seen.length() + " tapped bytes; " + figures;
        } finally {
            tap.destroy();
        }
    }

    private String standsAside() throws Exception {
        shuffle(4);
        Map<String, Long> figures = metrics();
        check(figures.get("running") == 0 && figures.get("fetched_bytes") == 0
              && totals.remoteBytes.get() > 0, "Spark alone carried the rows: " + figures);
        return "running=0";
    }

    /** One task reads two partitions, waits until the idle executor is released, and reads on. */
    private String executorRemoved() throws Exception {
        List<Long> pids = cluster.onEach(() -> ProcessHandle.current().pid());
        CollectionAccumulator<Map<String, Long>> figures =
            cluster.spark.sc().collectionAccumulator();
        Rows rows = new Rows(16);
        rows.check(JavaPairRDD.fromJavaRDD(
            rows.shuffled(cluster.spark, 4).mapPartitionsWithIndex((index, partition) -> {
                List<Tuple2<Integer, byte[]>> all = new ArrayList<>();
                partition.forEachRemaining(all::add);
                if (index == 1) {
                    await("dynamic allocation removes an executor",
                          () -> pids.stream().anyMatch(pid -> ProcessHandle.of(pid).isEmpty()));
                }
                figures.add(ownMetrics());
                return all.iterator();
            }, false).coalesce(1)));
        settle();
        Map<String, Long> before = figures.value().get(1);
        Map<String, Long> after = figures.value().get(3);
        long blocks = before.get("fetched_blocks");
        check(blocks > 0 && before.get("fallback_blocks") == 0
              && before.get("tcp.rx_bytes") >= before.get("fetched_bytes"),
              "Laneway brought the live executor's blocks: " + before);
        check(after.get("fetched_blocks") == blocks && after.get("fallback_blocks") == blocks,
              "the service brought the rest: " + after);
        checkMapsRanOnce();
        return blocks + " blocks by Laneway, then " + blocks + " from the service";
    }

    /** Only YARN names mergers, so this names the services of both hosts itself. */
    private String pushed() throws Exception {
        // Of each map's 32 rows, two reducers get 7, which is too much to be pushed.
        Rows rows = new Rows(8);
        JavaPairRDD<Integer, byte[]> shuffled = rows.shuffled(cluster.spark, 5);
        Object dependencies = RDD.class.getMethod("dependencies").invoke(shuffled.rdd());
        MergingService.setAsMergers(((Seq<?>) dependencies).head(), "near", "far");
        // One task reads it all, since several would each run beside their merger.
        rows.check(shuffled.coalesce(1));
        Map<String, Long> figures = metrics();
        settle();
        long merged = totals.remoteMergedBytes.get();
        check(merged > 0, "merged blocks came from the other host's service");
        check(figures.get("fetched_bytes") > 0 && figures.get("fallback_blocks") == 0,
              "Laneway brought the blocks that were not merged: " + figures);
        return merged + " merged bytes, and " + figures.get("fetched_bytes") + " by Laneway";
    }

    private String decommissioned() throws Exception {
        Rows rows = new Rows(16);
        JavaPairRDD<Integer, byte[]> shuffled = rows.shuffled(cluster.spark, 4);
        rows.check(shuffled);
        checkCarried("tcp.rx_bytes");
        long pid = Collections.max(cluster.onEach(() ->
            SparkEnv.get().executorId().equals("1") ? ProcessHandle.current().pid() : 0));
        ((ExecutorAllocationClient) cluster.spark.sc().schedulerBackend()).decommissionExecutor(
            "1", new ExecutorDecommissionInfo("by the test", Option.empty()), false, false);
        await("the executor hands over its blocks and ends", () -> ProcessHandle.of(pid).isEmpty());

        // This waits for its replacement, which has to fetch every block from the survivor.
        long before = metrics().get("fetched_bytes");
        settle();
        totals.remoteBytes.set(0);
        rows.check(shuffled);
        Map<String, Long> figures = metrics();
        settle();
        long bytes = totals.remoteBytes.get();
        check(bytes >= 4 << 20 && figures.get("fetched_bytes") - before == bytes
              && figures.get("fallback_blocks") == 0, "Laneway fetched " + bytes + ": " + figures);
        checkMapsRanOnce();
        return bytes + " bytes by Laneway after the migration";
    }

    private String firewalled() throws Exception {
        onBothHosts("nft 'add table inet wall; add chain inet wall in { type filter hook input"
            + " priority 0; }; add rule inet wall in tcp dport " + LANEWAY_PORTS + " drop'");
        Rows rows = new Rows(16);
        JavaPairRDD<Integer, byte[]> shuffled = rows.shuffled(cluster.spark, 8);
        rows.check(shuffled);
        List<Long> waits = cluster.onEach(() -> ownMetrics().get("vain_wait_millis"));
        settle();
        long sparkWaited = totals.fetchWaitMillis.get();
        check(waits.stream().allMatch(wait -> wait >= 2000 && wait < 4000) && sparkWaited < 15_000,
              "each executor lost about 2 s: " + waits + ", and by Spark's count " + sparkWaited);
        rows.check(shuffled);
        Map<String, Long> figures = metrics();
        settle();
        check(figures.get("vain_wait_millis") == waits.get(0) + waits.get(1), "that was once");
        check(figures.get("fetched_blocks") == 0
              && figures.get("fallback_blocks") == totals.remoteBlocks.get(),
              "Spark's transport fetched every block: " + figures);
        long againWaited = totals.fetchWaitMillis.get() - sparkWaited;

        onBothHosts("nft delete table inet wall");
        await("Laneway takes over once the firewall has gone", () -> {
            rows.check(shuffled);
            return cluster.onEach(() -> ownMetrics().get("fetched_bytes")).stream()
                .allMatch(bytes -> bytes > 0);
        });
        return "vain waits of " + waits + " ms; all tasks waited " + sparkWaited + " ms, then "
            + againWaited;
    }

    /** The near executor writes all rows. Of the two far ones, one stops amid its fetches. */
    private String readerStopped() throws Exception {
        onBothHosts("tc qdisc add dev eth0 root tbf rate 160mbit" + QUEUE);
        long victim = Collections.max(
            cluster.onEach(() -> isNear() ? 0 : ProcessHandle.current().pid()));
        String written = Files.createTempDirectory("written").toString();
        Rows rows = new Rows(96);
        JavaPairRDD<Integer, byte[]> shuffled = cluster.spark
            .parallelize(Collections.nCopies(Rows.MAPS + 2, 0), Rows.MAPS + 2)
            .flatMapToPair(unused -> {
                if (!isNear()) {
                    await("all is written", () -> Cluster.filesIn(written).size() == Rows.MAPS);
                    return Collections.emptyIterator();
                }
                int map = Cluster.filesIn(written).size();
                Files.createFile(Path.of(written, String.valueOf(map)));
                return rows.ofMap(map);
            }).partitionBy(new HashPartitioner(3));
        settle();
        long before = totals.resultTasks.get();
        CompletableFuture<Void> job = CompletableFuture.runAsync(() -> rows.check(
            shuffled.mapPartitionsToPair(partition -> {
                if (ProcessHandle.current().pid() == victim && partition.hasNext()) {
                    shell("kill -STOP " + victim);
                } else {
                    await("the reader has stopped", () -> isStopped(victim));
                }
                return partition;
            })));
        try {
            await("the other readers finish", () -> job.isDone() || isStopped(victim)
                && totals.resultTasks.get() >= before + 2);
        } finally {
            shell("kill -CONT " + victim);
        }
        job.get();
        return checkCarried("tcp.rx_bytes").toString();
    }

    /** Laneway has eth1 and eth2, and Spark's own messages keep to eth0. */
    private String railLost() throws Exception {
        for (String rail : List.of("eth1", "eth2")) {
            onBothHosts("tc qdisc add dev " + rail + " root tbf rate 40mbit" + QUEUE);
        }
        CompletableFuture<Void> job = CompletableFuture.runAsync(() -> shuffle(128));
        await("both rails carry the shuffle",
              () -> job.isDone() || received("eth1") > 3 << 20 && received("eth2") > 3 << 20);
        shell("ip link set eth1 down");
        long before = received("eth2");
        job.get();
        long after = received("eth2") - before;
        Map<String, Long> figures = checkCarried("tcp.rx_bytes");
        check(after > 8 << 20, "the rail went down in mid-shuffle");
        check(figures.get("failovers") > 0, "the failover shows: " + figures);
        return after + " bytes came by the other rail; " + figures;
    }

    private String inContainers() throws Exception {
        shuffle(64);
        Map<String, Long> figures = checkCarried("mapped.bytes", "shm.rx_bytes");
        long read = cluster.onEach(Cluster::bytesReadByEventLoops).stream()
            .mapToLong(bytes -> bytes).sum();
        // They do read their own classes, and their event descriptors.
        check(read < totals.remoteBytes.get() / 20, "the loops read no block, but " + read);
        return "the loops read " + read + " bytes; " + figures;
    }

    private void shuffle(int mebibytes) {
        Rows rows = new Rows(mebibytes);
        rows.check(rows.shuffled(cluster.spark, 4));
    }

    private void settle() throws Exception {
        cluster.spark.sc().listenerBus().waitUntilEmpty();
    }

    private void checkMapsRanOnce() {
        check(totals.mapTasks.get() == Rows.MAPS, "no map task ran again");
    }

    /** Throws unless these counters account for all that Spark saw come. */
    private Map<String, Long> checkCarried(String... counters) throws Exception {
        Map<String, Long> figures = metrics();
        settle();
        long bytes = totals.remoteBytes.get();
        check(bytes > 1 << 20 && figures.get("fetched_bytes") == bytes
              && figures.get("fallback_blocks") == 0
              && Arrays.stream(counters).mapToLong(figures::get).sum() >= bytes,
              "Laneway carried all " + bytes + " bytes: " + figures);
        return figures;
    }

    private Map<String, Long> metrics() throws Exception {
        Map<String, Long> sums = new TreeMap<>();
        cluster.onEach(StandaloneJob::ownMetrics)
            .forEach(own -> own.forEach((name, value) -> sums.merge(name, value, Long::sum)));
        return sums;
    }

    private static Map<String, Long> ownMetrics() throws Exception {
        MBeanServer server = ManagementFactory.getPlatformMBeanServer();
        Map<String, Long> figures = new HashMap<>();
        for (ObjectName gauge : server.queryNames(new ObjectName("metrics:name=*.laneway.*,*"),
                                                  null)) {
            figures.put(gauge.getKeyProperty("name").replaceFirst(".*\\.laneway\\.", ""),
                        ((Number) server.getAttribute(gauge, "Value")).longValue());
        }
        return figures;
    }

    private static boolean isNear() {
        return SparkEnv.get().blockManager().blockManagerId().host().equals("near");
    }

    private static boolean isStopped(long pid) throws IOException {
        return Files.readString(Path.of("/proc/" + pid + "/status")).contains("(stopped)");
    }

    private static long received(String device) throws IOException {
        return Long.parseLong(
            Files.readString(Path.of("/sys/class/net", device, "statistics/rx_bytes")).trim());
    }

    private static void shell(String command) throws Exception {
        check(new ProcessBuilder("sh", "-c", command).inheritIO().start().waitFor() == 0,
              command + " works");
    }

    private static void onBothHosts(String command) throws Exception {
        shell(command + " && nsenter --target $FAR_PID --net " + command);
    }
}
