package org.openucx.jucx.ucp;

import org.laneway.jni.Native;

/**
 * Lets threads sleep on a worker and signal it without its lock, and keeps the worker from being
 * destroyed under them.
 */
final class Sleeper {
    private long worker;
    private int sleeping;

    Sleeper(long worker) {
        this.worker = worker;
    }

    /** A closed worker has nobody to wake. */
    synchronized void signal() {
        if (worker != 0) {
            Checks.succeeded(Native.workerSignal(worker), "signal the worker");
        }
    }

    /** Call it under the worker's lock, once that is armed, and {@link #sleep} after leaving it. */
    synchronized void prepare() {
        sleeping++;
    }

    void sleep(int fd) {
        try {
            Checks.succeeded(Native.awaitReadable(fd), "wait for the worker's events");
        } finally {
            synchronized (this) {
                sleeping--;
                notifyAll();
            }
        }
    }

    /** Wakes the sleepers and waits until they are gone. Call it under the worker's lock. */
    synchronized void close() {
        boolean interrupted = false;
        while (sleeping > 0) {
            Native.workerSignal(worker);
            try {
                wait(10);
            } catch (InterruptedException e) {
                interrupted = true;
            }
        }
        worker = 0;
        if (interrupted) {
            Thread.currentThread().interrupt();
        }
    }
}
