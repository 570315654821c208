package org.laneway.spark;

import java.nio.ByteBuffer;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.ThreadFactory;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.function.Function;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.util.TransportConf;
import org.openucx.jucx.ucp.UcpContext;
import org.openucx.jucx.ucp.UcpParams;
import org.openucx.jucx.ucp.UcpWorker;
import org.openucx.jucx.ucp.UcpWorkerParams;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * An executor's worker and its threads. One thread, the event loop, owns the worker and the state
 * of the server and the fetcher, and sleeps when there is nothing to do. Others read and write
 * files for it.
 */
final class Transport implements AutoCloseable {
    /** Work on files. */
    interface DiskTask {
        void run() throws Exception;
    }

    private static final Logger LOG = LoggerFactory.getLogger(Transport.class);
    private static final int DISK_THREADS = 8;
    private static final long IDLE_NANOS = TimeUnit.SECONDS.toNanos(30);
    private static final long STOP_SECONDS = 5;

    final UcpWorker worker;
    final BufferPool pool;
    final Wire wire = new Wire();

    private final TransportConf conf;
    private final byte[] address;
    private final BlockServer server;
    private final BlockFetcher fetcher;
    private final Queue<Runnable> tasks = new ConcurrentLinkedQueue<>();
    private final ExecutorService disk =
        Executors.newFixedThreadPool(DISK_THREADS, daemons("laneway-disk"));
    private final ScheduledExecutorService timer =
        Executors.newSingleThreadScheduledExecutor(daemons("laneway-timer"));
    private final Thread loop = daemons("laneway-loop").newThread(this::runLoop);
    /** Set under this object's lock, so that no fetch is queued after the loop's last look. */
    private volatile boolean closed;
    private int diskTasks;
    private boolean ticking;
    private long lastActivity;

    /** {@code settings} override Laneway's environment, and {@code blocks} finds local blocks. */
    Transport(TransportConf conf, Map<String, String> settings,
              Function<String, ManagedBuffer> blocks) {
        this.conf = conf;
        UcpParams params = new UcpParams().requestAmFeature().requestWakeupFeature();
        settings.forEach(params::setConfig);
        UcpContext context = new UcpContext(params);
        try {
            worker = context.newWorker(new UcpWorkerParams());
            pool = new BufferPool(context);
            ByteBuffer packed = worker.getAddress();
            address = new byte[packed.remaining()];
            packed.get(address);
            server = new BlockServer(this, blocks);
            fetcher = new BlockFetcher(this, conf.connectionTimeoutMs());
        } catch (RuntimeException e) {
            context.close();
            throw e;
        }
        loop.start();
    }

    static ThreadFactory daemons(String name) {
        AtomicInteger count = new AtomicInteger();
        return task -> {
            Thread thread = new Thread(task, name + "-" + count.getAndIncrement());
            thread.setDaemon(true);
            return thread;
        };
    }

    byte[] address() {
        return address.clone();
    }

    /**
     * Gives blocks to the listener in order, in memory or, if {@code files} is not null, on disk.
     * At the first failure, those that are left go to {@code onFailure}.
     */
    void fetch(String peer, byte[] peerAddress, String[] blockIds, BlockFetchingListener listener,
               DownloadFileManager files, BlockAssembler.FailureListener onFailure) {
        BlockAssembler assembler = new BlockAssembler(blockIds, listener, files, conf, onFailure);
        synchronized (this) {
            if (!closed) {
                execute(() -> fetcher.fetch(peer, peerAddress, assembler));
                return;
            }
        }
        assembler.fail(new IllegalStateException("Laneway has stopped"));
    }

    void freeIdleBuffers() {
        pool.freeIdle();
    }

    /** Runs a task on a disk thread, and then gives its failure, or null, to the event loop. */
    void onDisk(DiskTask task, Consumer<Throwable> then) {
        diskTasks++;
        disk.execute(() -> {
            Throwable failure = attempt(task);
            execute(() -> {
                diskTasks--;
                then.accept(failure);
            });
        });
    }

    /** Keeps the timer going. It stops once nothing is pending or pooled. */
    void noteActivity() {
        lastActivity = System.nanoTime();
        keepTicking();
    }

    @Override
    public void close() {
        synchronized (this) {
            closed = true;
        }
        worker.signal();
        try {
            loop.join(TimeUnit.SECONDS.toMillis(STOP_SECONDS));
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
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

    private void execute(Runnable task) {
        tasks.add(task);
        worker.signal();
    }

    private void keepTicking() {
        if (!ticking) {
            ticking = true;
            timer.schedule(() -> execute(this::tick), 1, TimeUnit.SECONDS);
        }
    }

    private void tick() {
        ticking = false;
        fetcher.failStalled();
        if (System.nanoTime() - lastActivity > IDLE_NANOS) {
            pool.freeIdle();
        }
        if (fetcher.isBusy() || !pool.isEmpty()) {
            keepTicking();
        }
    }

    private void runLoop() {
        while (!closed) {
            step();
        }
        runTasks();
        server.close();
        fetcher.close();
        while (diskTasks > 0) {
            step();
        }
        worker.close();
        disk.shutdown();
        timer.shutdownNow();
        pool.close();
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
