package org.laneway.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Function;
import org.apache.spark.SparkConf;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.SimpleDownloadFile;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.io.TempDir;

/** Two transports in one JVM, with a stand-in for Spark's own client behind the fetching one. */
abstract class TransportFixture {
    record Result(String name, ManagedBuffer block, Throwable failure) {}

    @TempDir
    Path folder;

    final Map<String, ManagedBuffer> blocks = new ConcurrentHashMap<>();
    final BlockingQueue<Result> results = new LinkedBlockingQueue<>();
    final AtomicInteger downloads = new AtomicInteger();
    Function<String, ManagedBuffer> resolver = blocks::get;
    final Map<String, ExecutorAddress> addresses = new ConcurrentHashMap<>();
    Routes.Directory directory = addresses::get;
    /** However busy the machine is, no time limit ends unless a test has set it. */
    final SparkConf sparkConf = new SparkConf(false).set(Settings.CONNECT_WAIT, "1h")
        .set(Settings.SILENCE_TIMEOUT, "1h").set("spark.shuffle.io.connectionTimeout", "1h");
    final TransportConf conf = new TransportConf("shuffle", MapConfigProvider.EMPTY);
    Runnable onBlock = () -> {};
    Transport server;
    Transport fetcher;
    LanewayClient client;

    final BlockFetchingListener listener = new BlockFetchingListener() {
        @Override
        public void onBlockFetchSuccess(String name, ManagedBuffer block) {
            onBlock.run();
            results.add(new Result(name, block.retain(), null));
        }

        @Override
        public void onBlockFetchFailure(String name, Throwable failure) {
            results.add(new Result(name, null, failure));
        }
    };

    static final class LeftToSpark extends Exception {
        private static final long serialVersionUID = 1L;
    }

    static final class FailingClient extends BlockStoreClient {
        @Override
        public void fetchBlocks(String host, int port, String executor, String[] names,
                                BlockFetchingListener listener, DownloadFileManager files) {
            List.of(names).forEach(name -> listener.onBlockFetchFailure(name, new LeftToSpark()));
        }

        @Override
        public void close() {}
    }

    Transport newTransport(String transport, String executorId) {
        Settings settings = new Settings(sparkConf, executorId);
        settings.library.putAll(Map.of("TLS", transport, "NET_DEVICES", "lo"));
        return new Transport(settings, name -> resolver.apply(name));
    }

    /** The server is executor 1. */
    void start(String transport) {
        server = newTransport(transport, "1");
        fetcher = newTransport(transport, "0");
        addresses.put("1", server.address);
        client = new LanewayClient(fetcher, id -> directory.find(id), new FailingClient());
    }

    @AfterEach
    void stopAndFindNoLeak() throws Exception {
        if (server != null) {
            fetcher.close();
            server.close();
        }
        // Closing waits only so long, and a busy machine may need longer.
        for (Thread loop : eventLoops()) {
            loop.join();
        }
        assertEquals(0, ShuffleStatistics.BUFFER_BYTES.get());
        for (File descriptor : new File("/proc/self/fd").listFiles()) {
            assertFalse(descriptor.getCanonicalFile().toPath().startsWith(folder.toRealPath()));
        }
    }

    Map<String, byte[]> store(List<Integer> sizes) throws IOException {
        Map<String, byte[]> contents = new HashMap<>();
        Path file = folder.resolve("data");
        try (RandomAccessFile data = new RandomAccessFile(file.toFile(), "rw")) {
            for (int i = 0; i < sizes.size(); i++) {
                byte[] bytes = new byte[sizes.get(i)];
                new Random(i).nextBytes(bytes);
                contents.put(name(i), bytes);
                blocks.put(name(i), new FileSegmentManagedBuffer(conf, file.toFile(),
                                                                 data.length(), bytes.length));
                data.write(bytes);
            }
        }
        return contents;
    }

    static String name(int index) {
        return "shuffle_0_0_" + index;
    }

    void fetch(int first, int count, DownloadFileManager files) {
        String[] names = new String[count];
        for (int i = 0; i < count; i++) {
            names[i] = name(first + i);
        }
        client.fetchBlocks("localhost", 0, "1", names, listener, files);
    }

    Result next() throws InterruptedException {
        return results.take();
    }

    void expect(Map<String, byte[]> contents) throws Exception {
        Map<String, byte[]> missing = new HashMap<>(contents);
        while (!missing.isEmpty()) {
            Result result = next();
            assertEquals(null, result.failure());
            try (InputStream stream = result.block().createInputStream()) {
                assertArrayEquals(missing.remove(result.name()), stream.readAllBytes());
            }
            result.block().release();
        }
    }

    DownloadFileManager files(Function<TransportConf, DownloadFile> maker) {
        return new DownloadFileManager() {
            @Override
            public DownloadFile createTempFile(TransportConf fileConf) {
                return maker.apply(fileConf);
            }

            @Override
            public boolean registerTempFileToClean(DownloadFile file) {
                return true;
            }
        };
    }

    /** Several disk threads ask for names at once, and two cores can read the same time. */
    DownloadFileManager onDisk() {
        return files(fileConf -> new SimpleDownloadFile(
            folder.resolve("download" + downloads.incrementAndGet()).toFile(), fileConf));
    }

    static List<Thread> eventLoops() {
        return Thread.getAllStackTraces().keySet().stream()
            .filter(thread -> thread.getName().startsWith("laneway-loop")).toList();
    }

    static void await(CountDownLatch latch) {
        try {
            assertTrue(latch.await(100, TimeUnit.SECONDS));
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }
}
