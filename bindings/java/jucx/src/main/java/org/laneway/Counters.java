package org.laneway;

import java.util.Objects;
import org.laneway.jni.Native;

/** Laneway's counters for this process, which show what a transport has carried. */
public final class Counters {
    private Counters() {}

    /** Reads a counter such as {@code shm.rx_bytes} or {@code tcp.tx_bytes}. */
    public static long read(String name) {
        Native.load();
        return Native.readCounter(Objects.requireNonNull(name, "name"));
    }
}
