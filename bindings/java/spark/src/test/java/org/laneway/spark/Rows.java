package org.laneway.spark;

import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Iterator;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.stream.IntStream;
import org.apache.spark.HashPartitioner;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.api.java.JavaSparkContext;
import scala.Tuple2;

/** Seeded random rows, each of which starts with a text that a tap on the network can find. */
final class Rows implements Serializable {
    static final byte[] MARK = "a plain row of the shuffle".getBytes(StandardCharsets.US_ASCII);
    static final int MAPS = 8;

    private static final long serialVersionUID = 1L;
    private static final int ROW_BYTES = 1 << 15;

    private final int rowsPerMap;

    Rows(int mebibytes) {
        rowsPerMap = (mebibytes << 20) / ROW_BYTES / MAPS;
    }

    Iterator<Tuple2<Integer, byte[]>> ofMap(int map) {
        Random random = new Random(map);
        return IntStream.range(0, rowsPerMap).mapToObj(row -> {
            byte[] bytes = new byte[ROW_BYTES];
            random.nextBytes(bytes);
            System.arraycopy(MARK, 0, bytes, 0, MARK.length);
            return new Tuple2<>(map * rowsPerMap + row, bytes);
        }).iterator();
    }

    JavaPairRDD<Integer, byte[]> shuffled(JavaSparkContext spark, int reducers) {
        return spark.parallelize(IntStream.range(0, MAPS).boxed().toList(), MAPS)
            .flatMapToPair(this::ofMap).partitionBy(new HashPartitioner(reducers));
    }

    /** Runs a job, and throws unless that sees each row once, as it was made. */
    void check(JavaPairRDD<Integer, byte[]> shuffled) {
        Map<Integer, Integer> missing = new TreeMap<>();
        for (int map = 0; map < MAPS; map++) {
            ofMap(map).forEachRemaining(row -> missing.put(row._1(), Arrays.hashCode(row._2())));
        }
        for (Tuple2<Integer, Integer> row : shuffled.mapValues(Arrays::hashCode).collect()) {
            Cluster.check(row._2().equals(missing.remove(row._1())), row._1() + " came intact");
        }
        Cluster.check(missing.isEmpty(), "every row came");
    }
}
