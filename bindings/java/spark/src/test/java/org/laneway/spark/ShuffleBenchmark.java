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
import org.apache.spark.util.CollectionAccumulator;
import scala.Tuple2;

/**
 * Times a job that repartitions 1 GiB of random rows, and the fetching of its blocks alone, on a
 * new cluster for each of Netty, shared memory and TCP. Prints "result NAME JOB FETCH", in seconds.
 */
public final class ShuffleBenchmark {
    private static final int MAPS = 16;
    private static final int REDUCERS = 64;
    private static final int ROW_BYTES = 4096;
    /** Spark's defaults make requests of about 10 MiB, and keep five in flight. */
    private static final int BLOCKS_IN_REQUEST = 10;
    private static final int REQUESTS_IN_FLIGHT = 5;

    private record MapOutput(String executor, String host, int port, long id)
        implements Serializable {}

    private ShuffleBenchmark() {}

    /** Takes the size in MiB, the numbers of timed jobs and of timed fetches, and the names. */
    public static void main(String[] arguments) throws Exception {
        long bytes = Long.parseLong(arguments[0]) << 20;
        int jobs = Integer.parseInt(arguments[1]);
        int fetches = Integer.parseInt(arguments[2]);
        for (String name : Arrays.copyOfRange(arguments, 3, arguments.length)) {
            SparkConf conf = Cluster.conf(name)
                .set("spark.serializer", "org.apache.spark.serializer.KryoSerializer")
                .set("spark.cleaner.referenceTracking", "false");
            if (!name.equals("netty")) {
                Cluster.withLaneway(conf, name, true);
            }
            try (Cluster cluster = new Cluster(conf)) {
                cluster.onEach(() -> 0);
                // The first of each kind warms up.
                double[] jobSeconds = new double[1 + jobs];
                List<MapOutput> outputs = null;
                for (int shuffle = 0; shuffle <= jobs; shuffle++) {
                    if (shuffle > 0) {
                        cluster.removeShuffle(shuffle - 1);
                    }
                    long start = System.nanoTime();
                    outputs = job(cluster, bytes);
                    jobSeconds[shuffle] = (System.nanoTime() - start) / 1e9;
                }
                double[] fetchSeconds = new double[1 + fetches];
                for (int round = 0; round <= fetches; round++) {
                    fetchSeconds[round] = fetchAll(cluster, jobs, outputs, bytes);
                }
                if (!name.equals("netty")) {
                    cluster.checkCarried(name, bytes * (1 + fetches));
                }
                System.out.println("samples " + name + " " + Arrays.toString(jobSeconds) + " "
                    + Arrays.toString(fetchSeconds));
                System.out.println("result " + name + " " + warmMedian(jobSeconds) + " "
                    + warmMedian(fetchSeconds));
            }
        }
    }

    private static double warmMedian(double[] seconds) {
        return Arrays.stream(seconds).skip(1).sorted().toArray()[(seconds.length - 1) / 2];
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
    private static double fetchAll(Cluster cluster, int shuffle, List<MapOutput> outputs,
                                   long bytes) throws Exception {
        List<long[]> spans = cluster.onEach(() -> fetchRemote(shuffle, outputs));
        long[] a = spans.get(0);
        long[] b = spans.get(1);
        Cluster.check(a[2] + b[2] >= bytes, "every block was fetched");
        // Processes on one Linux machine share the clock.
        return (Math.max(a[1], b[1]) - Math.min(a[0], b[0])) / 1e9;
    }

    /** Returns the start, the end and the bytes: an array, since Kryo cannot write a record. */
    private static long[] fetchRemote(int shuffle, List<MapOutput> outputs) throws Exception {
        SparkEnv env = SparkEnv.get();
        List<MapOutput> remote =
            outputs.stream().filter(output -> !output.executor().equals(env.executorId())).toList();
        List<String> names = new ArrayList<>();
        for (int reducer = 0; reducer < REDUCERS; reducer++) {
            for (MapOutput output : remote) {
                names.add("shuffle_" + shuffle + "_" + output.id() + "_" + reducer);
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
                env.blockManager().blockStoreClient().fetchBlocks(peer.host(), peer.port(),
                    peer.executor(), names.subList(asked, end).toArray(new String[0]), listener,
                    null);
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
