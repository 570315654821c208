package org.laneway.spark;

import java.nio.ByteBuffer;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Function;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.openucx.jucx.ucp.UcpWorker;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * A worker and the thread that owns it, which can serve or fetch. The thread sleeps when there is
 * nothing to do, and leaves all that may wait for a disk to the disk threads.
 */
final class EventLoop {
    /** Work on files. */
    interface DiskTask {
        void run() throws Exception;
    }

    static final long TICK_MILLIS = 1000;

    private static final Logger LOG = LoggerFactory.getLogger(EventLoop.class);

    final UcpWorker worker;
    final BufferPool pool;
    final Wire wire = new Wire();
    final BlockFetcher fetcher;

    private final Transport transport;
    private final BlockServer server;
    private final Queue<Runnable> tasks = new ConcurrentLinkedQueue<>();
    private final Thread thread = new Thread(this::run);
    /** Set under this object's lock, so that no task is submitted after the loop's last look. */
    private volatile boolean stopping;
    private int diskTasks;
    private boolean ticking;

    EventLoop(Transport transport, UcpWorker worker, Function<String, ManagedBuffer> blocks) {
        this.transport = transport;
        this.worker = worker;
        pool = transport.pool;
        server = new BlockServer(this, transport.settings.threads, blocks);
        fetcher = new BlockFetcher(this, transport.settings.silenceMillis);
    }

    byte[] address() {
        ByteBuffer packed = worker.getAddress();
        byte[] address = new byte[packed.remaining()];
        packed.get(address);
        return address;
    }

    void start(String name) {
        thread.setName(name);
        thread.setDaemon(true);
        thread.start();
    }

    /** For any thread. False if the loop is stopping, and will not run the task. */
    synchronized boolean submit(Runnable task) {
        if (!stopping) {
            enqueue(task);
        }
        return !stopping;
    }

    synchronized void stop() {
        stopping = true;
        worker.signal();
    }

    void awaitEnd(long nanos) throws InterruptedException {
        TimeUnit.NANOSECONDS.timedJoin(thread, nanos);
    }

    /** Runs a task on a disk thread, and then gives its failure, or null, to this loop. */
    void onDisk(DiskTask task, Consumer<Throwable> then) {
        transport.disk.execute(() -> {
            Throwable failure = attempt(task);
            enqueue(() -> {
                diskTasks--;
                then.accept(failure);
            });
        });
        diskTasks++;
    }

    /** Starts the timer, which stops by itself once nothing is pending or pooled. */
    void keepTicking() {
        if (!ticking) {
            ticking = true;
            Threads.TIMER.schedule(() -> submit(this::tick), TICK_MILLIS, TimeUnit.MILLISECONDS);
        }
    }

    private static Throwable attempt(DiskTask task) {
        try {
            task.run();
            return null;
        } catch (Throwable t) {
            return t;
        }
    }

    private void enqueue(Runnable task) {
        tasks.add(task);
        worker.signal();
    }

    private void tick() {
        ticking = false;
        fetcher.tick();
        pool.freeIfUnused();
        if (fetcher.isBusy() || !pool.isEmpty()) {
            keepTicking();
        }
    }

    private void run() {
        while (!stopping || !tasks.isEmpty()) {
            step();
        }
        server.close();
        fetcher.close();
        while (diskTasks > 0) {
            step();
        }
        worker.close();
        transport.onLoopEnded();
    }

    private void step() {
        try {
            boolean ran = runTasks();
            if (worker.progress() == 0 && !ran) {
                worker.waitForEvents();
            }
        } catch (Throwable t) {
            // The loop must live, or fetches would wait for ever. The timer ends the one concerned.
            LOG.error("Laneway's event loop met an error, and goes on", t);
        }
    }

    private boolean runTasks() {
        boolean ran = false;
        for (Runnable task = tasks.poll(); task != null; task = tasks.poll()) {
            ran = true;
            task.run();
        }
        return ran;
    }
}
