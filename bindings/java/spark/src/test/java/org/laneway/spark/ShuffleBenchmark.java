package org.laneway.spark;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.TaskContext;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.util.CollectionAccumulator;
import scala.Tuple2;

/**
 * Times a job that repartitions random rows, or the fetching of its blocks alone, on a new cluster.
 * Prints "result" and the median seconds: of the job, or of Netty's fetch and then of Laneway's.
 */
public final class ShuffleBenchmark {
    private static final int MAPS = 16;
    private static final int REDUCERS = 64;
    private static final int ROW_BYTES = 4096;
    private static final int WARM_UP_JOBS = 1;
    private static final int WARM_UP_FETCHES = 3;
    /** Spark's defaults make requests of about 10 MiB, and keep five in flight. */
    private static final int BLOCKS_IN_REQUEST = 10;
    private static final int REQUESTS_IN_FLIGHT = 5;

    private record MapOutput(String executor, String host, int port, long id)
        implements Serializable {}

    private ShuffleBenchmark() {}

    /** Takes job or fetch, the size in MiB, the number of timed rounds, and netty, shm or tcp. */
    public static void main(String[] arguments) throws Exception {
        long bytes = Long.parseLong(arguments[1]) << 20;
        int rounds = Integer.parseInt(arguments[2]);
        String name = arguments[3];
        SparkConf conf = Cluster.conf(name)
            .set("spark.serializer", "org.apache.spark.serializer.KryoSerializer")
            .set("spark.cleaner.referenceTracking", "false");
        if (!name.equals("netty")) {
            Cluster.withLaneway(conf, name, true);
        }
        try (Cluster cluster = new Cluster(conf)) {
            cluster.onEach(() -> 0);
            System.out.println("result " + (arguments[0].equals("job")
                ? timeJobs(cluster, bytes, rounds) : timeFetches(cluster, bytes, rounds)));
            if (!name.equals("netty")) {
                System.out.println(cluster.checkCarried(name, bytes * rounds / 3));
            }
        }
    }

    private static String timeJobs(Cluster cluster, long bytes, int rounds) {
        double[] seconds = new double[WARM_UP_JOBS + rounds];
        for (int shuffle = 0; shuffle < seconds.length; shuffle++) {
            long start = System.nanoTime();
            job(cluster, bytes);
            seconds[shuffle] = (System.nanoTime() - start) / 1e9;
            cluster.removeShuffle(shuffle);
        }
        return warmMedian(seconds, WARM_UP_JOBS);
    }

    /** The two take turns, on the same executors and files. */
    private static String timeFetches(Cluster cluster, long bytes, int rounds) throws Exception {
        List<MapOutput> outputs = job(cluster, bytes);
        double[] netty = new double[WARM_UP_FETCHES + rounds];
        double[] laneway = new double[netty.length];
        for (int round = 0; round < netty.length; round++) {
            netty[round] = fetchAll(cluster, true, outputs, bytes);
            laneway[round] = fetchAll(cluster, false, outputs, bytes);
        }
        return warmMedian(netty, WARM_UP_FETCHES) + " " + warmMedian(laneway, WARM_UP_FETCHES);
    }

    private static String warmMedian(double[] seconds, int warmUps) {
        System.out.println("samples " + Arrays.toString(seconds));
        double[] warm = Arrays.stream(seconds).skip(warmUps).sorted().toArray();
        return String.valueOf(warm[warm.length / 2]);
    }

    private static List<MapOutput> job(Cluster cluster, long bytes) {
        CollectionAccumulator<MapOutput> outputs = cluster.spark.sc().collectionAccumulator();
        int rows = (int) (bytes / MAPS / ROW_BYTES);
        long received = cluster.spark.parallelize(IntStream.range(0, MAPS).boxed().toList(), MAPS)
            .flatMapToPair(seed -> {
                var self = SparkEnv.get().blockManager().blockManagerId();
                outputs.add(new MapOutput(self.executorId(), self.host(), self.port(),
                                          TaskContext.get().taskAttemptId()));
                SplittableRandom random = new SplittableRandom(seed);
                return IntStream.range(0, rows).mapToObj(key -> {
                    byte[] row = new byte[ROW_BYTES];
                    random.nextBytes(row);
                    return new Tuple2<>(key, row);
                }).iterator();
            })
            .partitionBy(new HashPartitioner(REDUCERS))
            .map(row -> (long) row._2().length).reduce(Long::sum);
        Cluster.check(received == bytes, "the job saw every byte");
        return new ArrayList<>(outputs.value());
    }

    /** Each executor fetches all that the other wrote, both at once, as in a real shuffle. */
    private static double fetchAll(Cluster cluster, boolean byNetty, List<MapOutput> outputs,
                                   long bytes) throws Exception {
        List<long[]> spans = cluster.onEach(() -> fetchRemote(byNetty, outputs));
        long[] a = spans.get(0);
        long[] b = spans.get(1);
        Cluster.check(a[2] + b[2] >= bytes, "every block was fetched");
        // Processes on one Linux machine share the clock.
        return (Math.max(a[1], b[1]) - Math.min(a[0], b[0])) / 1e9;
    }

    /** Returns the start, the end and the bytes: an array, since Kryo cannot write a record. */
    private static long[] fetchRemote(boolean byNetty, List<MapOutput> outputs) throws Exception {
        SparkEnv env = SparkEnv.get();
        BlockStoreClient client = byNetty ? env.blockManager().blockTransferService()
            : env.blockManager().blockStoreClient();
        List<MapOutput> remote =
            outputs.stream().filter(output -> !output.executor().equals(env.executorId())).toList();
        List<String> names = new ArrayList<>();
        for (int reducer = 0; reducer < REDUCERS; reducer++) {
            for (MapOutput output : remote) {
                names.add("shuffle_0_" + output.id() + "_" + reducer);
            }
        }
        BlockingQueue<Object> results = new LinkedBlockingQueue<>();
        BlockFetchingListener listener = new BlockFetchingListener() {
            @Override
            public void onBlockFetchSuccess(String name, ManagedBuffer block) {
                results.add(block.retain());
            }

            @Override
            public void onBlockFetchFailure(String name, Throwable failure) {
                results.add(failure);
            }
        };

        long start = System.nanoTime();
        long bytes = 0;
        for (int asked = 0, got = 0; got < names.size(); got++) {
            while (asked < names.size()
                   && asked - got <= BLOCKS_IN_REQUEST * (REQUESTS_IN_FLIGHT - 1)) {
                int end = Math.min(names.size(), asked + BLOCKS_IN_REQUEST);
                MapOutput peer = remote.get(0);
                client.fetchBlocks(peer.host(), peer.port(), peer.executor(),
                    names.subList(asked, end).toArray(new String[0]), listener, null);
                asked = end;
            }
            Object result = results.take();
            if (result instanceof Throwable failure) {
                throw new IllegalStateException(failure);
            }
            bytes += ((ManagedBuffer) result).size();
            ((ManagedBuffer) result).release();
        }
        return new long[] {start, System.nanoTime(), bytes};
    }
}
