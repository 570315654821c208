package org.laneway.spark;

import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkConf;
import org.apache.spark.TaskContext;
import org.apache.spark.shuffle.ShuffleHandle;
import org.apache.spark.shuffle.ShuffleReadMetricsReporter;
import org.apache.spark.shuffle.ShuffleReader;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import org.apache.spark.shuffle.sort.SortShuffleManager;

/**
 * Spark's sort shuffle, with remote blocks fetched through Laneway: a value for
 * {@code spark.shuffle.manager}. Spark makes it before the rest of its environment, so it starts
 * with the first shuffle.
 */
public final class LanewayShuffleManager extends SortShuffleManager {
    public LanewayShuffleManager(SparkConf conf) {
        super(conf);
    }

    @Override
    public <K, V, C> ShuffleHandle registerShuffle(int shuffleId,
                                                   ShuffleDependency<K, V, C> dependency) {
        Installation.start();
        return super.registerShuffle(shuffleId, dependency);
    }

    @Override
    public <K, V> ShuffleWriter<K, V> getWriter(ShuffleHandle handle, long mapId,
                                                TaskContext context,
                                                ShuffleWriteMetricsReporter metrics) {
        Installation.start();
        return super.getWriter(handle, mapId, context, metrics);
    }

    @Override
    public <K, C> ShuffleReader<K, C> getReader(ShuffleHandle handle, int startMapIndex,
                                                int endMapIndex, int startPartition,
                                                int endPartition, TaskContext context,
                                                ShuffleReadMetricsReporter metrics) {
        Installation.start();
        return super.getReader(handle, startMapIndex, endMapIndex, startPartition, endPartition,
                               context, metrics);
    }

    @Override
    public boolean unregisterShuffle(int shuffleId) {
        Installation.freeIdleBuffers();
        return super.unregisterShuffle(shuffleId);
    }

    @Override
    public void stop() {
        Installation.stop();
        super.stop();
    }
}
