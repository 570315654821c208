package org.laneway.spark;

import java.util.concurrent.Executor;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadFactory;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;

/** The shuffle's helper threads. They end when idle, so no pool has to be shut down. */
final class Threads {
    /** For short tasks that never block. */
    static final ScheduledExecutorService TIMER =
        endingWhenIdle(new ScheduledThreadPoolExecutor(1, daemons("laneway-timer")));

    private static final long IDLE_SECONDS = 60;

    private Threads() {}

    static ThreadFactory daemons(String name) {
        AtomicInteger count = new AtomicInteger();
        return task -> {
            Thread thread = new Thread(task, name + "-" + count.getAndIncrement());
            thread.setDaemon(true);
            return thread;
        };
    }

    static Executor pool(String name, int size) {
        return endingWhenIdle(new ThreadPoolExecutor(size, size, IDLE_SECONDS, TimeUnit.SECONDS,
                                                     new LinkedBlockingQueue<>(), daemons(name)));
    }

    private static <T extends ThreadPoolExecutor> T endingWhenIdle(T pool) {
        pool.setKeepAliveTime(IDLE_SECONDS, TimeUnit.SECONDS);
        pool.allowCoreThreadTimeOut(true);
        return pool;
    }
}
