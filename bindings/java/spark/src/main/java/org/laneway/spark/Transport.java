package org.laneway.spark;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Function;
import java.util.stream.Collectors;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.openucx.jucx.ucp.UcpContext;
import org.openucx.jucx.ucp.UcpParams;
import org.openucx.jucx.ucp.UcpWorkerParams;

/**
 * An executor's event loops, and what they share: the buffers and the disk threads. Half of the
 * loops serve and half fetch, so each direction of a shuffle has its own connections. On a shared
 * one, requests would queue behind the blocks that go their way, and the directions take turns.
 */
final class Transport implements AutoCloseable {
    private static final int MIN_DISK_THREADS = 8;
    private static final int DISK_THREADS_PER_LOOP = 2;
    private static final long STOP_NANOS = TimeUnit.SECONDS.toNanos(5);

    final Settings settings;
    final BufferPool pool;
    final Executor disk;
    final List<EventLoop> serving;
    final List<EventLoop> fetching;
    final ExecutorAddress address;

    private final List<EventLoop> loops = new ArrayList<>();
    private final AtomicInteger runningLoops;

    /** {@code blocks} finds local blocks. */
    Transport(Settings settings, Function<String, ManagedBuffer> blocks) {
        this.settings = settings;
        runningLoops = new AtomicInteger(2 * settings.threads);
        disk = Threads.pool("laneway-disk",
                            Math.max(MIN_DISK_THREADS, DISK_THREADS_PER_LOOP * settings.threads));
        UcpParams params = new UcpParams().requestAmFeature().requestWakeupFeature();
        settings.library.forEach(params::setConfig);
        UcpContext context = new UcpContext(params);
        try {
            pool = new BufferPool(context);
            while (loops.size() < 2 * settings.threads) {
                loops.add(new EventLoop(this, context.newWorker(new UcpWorkerParams()), blocks));
            }
            serving = loops.subList(0, settings.threads);
            fetching = loops.subList(settings.threads, loops.size());
            address = ExecutorAddress.ofThisProcess(
                serving.stream().map(EventLoop::address).collect(Collectors.toList()));
        } catch (RuntimeException e) {
            context.close();
            throw e;
        }
        for (int i = 0; i < loops.size(); i++) {
            loops.get(i).start("laneway-loop-" + i);
        }
    }

    void onLoopEnded() {
        if (runningLoops.decrementAndGet() == 0) {
            pool.close();
        }
    }

    /** A loop that waits for a slow disk may end after this has returned. */
    @Override
    public void close() {
        long deadline = System.nanoTime() + STOP_NANOS;
        loops.forEach(EventLoop::stop);
        try {
            for (EventLoop loop : loops) {
                loop.awaitEnd(deadline - System.nanoTime());
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }
}
