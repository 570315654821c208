package org.laneway.spark;

import java.util.concurrent.atomic.LongAdder;

/** What the shuffle has done in this JVM. A task reads the figures of its executor. */
public enum ShuffleStatistics {
    /** Blocks that Laneway brought here. */
    FETCHED_BLOCKS,
    /** Their bytes. */
    FETCHED_BYTES,
    /** Remote blocks that were left to Spark's transport, because Laneway could not fetch them. */
    FALLBACK_BLOCKS,
    /** Bytes sent to other executors, with 8 for each block's length. */
    SERVED_BYTES,
    /** The buffers that exist now, in use or idle. */
    BUFFER_BYTES,
    /** How long fetches waited for a contact that did not come in time, as behind a firewall. */
    VAIN_WAIT_MILLIS;

    private final LongAdder value = new LongAdder();

    /** The value now. */
    public long get() {
        return value.sum();
    }

    void add(long amount) {
        value.add(amount);
    }
}
