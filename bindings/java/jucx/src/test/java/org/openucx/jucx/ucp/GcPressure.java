package org.openucx.jucx.ucp;

import org.junit.jupiter.api.extension.BeforeAllCallback;
import org.junit.jupiter.api.extension.ExtensionContext;

/** Keeps the collector moving objects and freeing unreachable direct buffers. */
public final class GcPressure implements BeforeAllCallback {
    private static Thread thread;
    private static volatile byte[] garbage;

    public GcPressure() {}

    @Override
    public void beforeAll(ExtensionContext context) {
        start();
    }

    static synchronized void start() {
        if (thread == null) {
            thread = new Thread(GcPressure::churn, "gc-pressure");
            thread.setDaemon(true);
            thread.start();
        }
    }

    private static void churn() {
        try {
            for (int round = 0;; round++) {
                garbage = new byte[256 << 10];
                if (round % 50 == 0) {
                    System.gc();
                }
                Thread.sleep(2);
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }
}
