package org.laneway.spark;

import java.util.concurrent.atomic.AtomicLong;
import org.apache.spark.FetchFailed;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;

/** What Spark itself measured. */
final class TaskTotals extends SparkListener {
    final AtomicLong remoteBytes = new AtomicLong();
    final AtomicLong remoteBytesToDisk = new AtomicLong();
    final AtomicLong remoteBlocks = new AtomicLong();
    final AtomicLong remoteMergedBytes = new AtomicLong();
    final AtomicLong fetchWaitMillis = new AtomicLong();
    final AtomicLong fetchFailures = new AtomicLong();
    final AtomicLong failedTasks = new AtomicLong();
    final AtomicLong mapTasks = new AtomicLong();
    final AtomicLong resultTasks = new AtomicLong();

    @Override
    public void onTaskEnd(SparkListenerTaskEnd task) {
        if (task.reason() instanceof FetchFailed) {
            fetchFailures.incrementAndGet();
        } else if (task.taskMetrics() != null) {
            var read = task.taskMetrics().shuffleReadMetrics();
            remoteBytes.addAndGet(read.remoteBytesRead());
            remoteBytesToDisk.addAndGet(read.remoteBytesReadToDisk());
            remoteBlocks.addAndGet(read.remoteBlocksFetched());
            remoteMergedBytes.addAndGet(read.remoteMergedBytesRead());
            fetchWaitMillis.addAndGet(read.fetchWaitTime());
        }
        (!task.taskInfo().successful() ? failedTasks
            : task.taskType().equals("ResultTask") ? resultTasks : mapTasks).incrementAndGet();
    }
}
