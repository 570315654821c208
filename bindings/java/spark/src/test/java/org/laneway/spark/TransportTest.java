package org.laneway.spark;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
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
import java.util.zip.CRC32;
import org.apache.spark.SparkConf;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.DownloadFileWritableChannel;
import org.apache.spark.network.shuffle.SimpleDownloadFile;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;
import org.laneway.Counters;
import org.laneway.jni.Segments;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Two transports in one JVM, with a stand-in for Spark's own client behind the fetching one. */
class TransportTest {
    private record Result(String name, ManagedBuffer block, Throwable failure) {}

    @TempDir
    Path folder;

    private final Map<String, ManagedBuffer> blocks = new ConcurrentHashMap<>();
    private final BlockingQueue<Result> results = new LinkedBlockingQueue<>();
    private final AtomicInteger downloads = new AtomicInteger();
    private Function<String, ManagedBuffer> resolver = blocks::get;
    private TransportConf conf = confWithTimeout("100s");
    private Transport server;
    private Transport fetcher;
    private LanewayClient client;

    private final BlockFetchingListener listener = new BlockFetchingListener() {
        @Override
        public void onBlockFetchSuccess(String name, ManagedBuffer block) {
            results.add(new Result(name, block.retain(), null));
        }

        @Override
        public void onBlockFetchFailure(String name, Throwable failure) {
            results.add(new Result(name, null, failure));
        }
    };

    private static final class LeftToSpark extends Exception {
        private static final long serialVersionUID = 1L;
    }

    private static final class FailingClient extends BlockStoreClient {
        @Override
        public void fetchBlocks(String host, int port, String executor, String[] names,
                                BlockFetchingListener listener, DownloadFileManager files) {
            List.of(names).forEach(name -> listener.onBlockFetchFailure(name, new LeftToSpark()));
        }

        @Override
        public void close() {}
    }

    private static TransportConf confWithTimeout(String timeout) {
        return new TransportConf("shuffle",
            new MapConfigProvider(Map.of("spark.shuffle.io.connectionTimeout", timeout)));
    }

    private void start(String transport) {
        Map<String, String> settings = Map.of("TLS", transport, "NET_DEVICES", "lo");
        server = new Transport(conf, settings, name -> resolver.apply(name));
        fetcher = new Transport(conf, settings, blocks::get);
        client = new LanewayClient(fetcher, Map.of("1", server.address())::get,
                                   new FailingClient());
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

    private Map<String, byte[]> store(List<Integer> sizes) throws IOException {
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

    private static String name(int index) {
        return "shuffle_0_0_" + index;
    }

    private void fetch(int first, int count, DownloadFileManager files) {
        String[] names = new String[count];
        for (int i = 0; i < count; i++) {
            names[i] = name(first + i);
        }
        client.fetchBlocks("localhost", 0, "1", names, listener, files);
    }

    private Result next() throws InterruptedException {
        return results.take();
    }

    private void expect(Map<String, byte[]> contents) throws Exception {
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

    private DownloadFileManager files(Function<TransportConf, DownloadFile> maker) {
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
    private DownloadFileManager onDisk() {
        return files(fileConf -> new SimpleDownloadFile(
            folder.resolve("download" + downloads.incrementAndGet()).toFile(), fileConf));
    }

    @ParameterizedTest
    @CsvSource({"shm,false", "shm,true", "posix,false", "tcp,false", "tcp,true"})
    void bringsBlocksOfEverySize(String transport, boolean toDisk) throws Exception {
        start(transport);
        Random random = new Random(5);
        // The first sizes end a chunk exactly, and leave too little room for the next length.
        List<Integer> sizes = new ArrayList<>(
            List.of(Wire.CHUNK_SIZE - 8, 0, Wire.CHUNK_SIZE - 19, 1, 0, 5 * Wire.CHUNK_SIZE + 3));
        while (sizes.size() < 200) {
            sizes.add(random.nextInt(1 << random.nextInt(21)));
        }
        Map<String, byte[]> contents = store(sizes);
        long before = ShuffleStatistics.FETCHED_BYTES.get();
        for (int first = 0; first < 200; first += 20) {
            fetch(first, 20, toDisk ? onDisk() : null);
        }
        expect(contents);
        assertEquals(sizes.stream().mapToLong(size -> size).sum(),
                     ShuffleStatistics.FETCHED_BYTES.get() - before);
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void leavesLargeBlocksInTheirFilesAndClosesThose(String transport) throws Exception {
        start(transport);
        int large = OutgoingChunk.MIN_LEFT_IN_FILE;
        // They fill a chunk's buffer, then its table of files.
        List<Integer> sizes = new ArrayList<>(Collections.nCopies(20, large - 1));
        for (int i = 0; i < 3 * OutgoingChunk.MAX_FILES; i++) {
            sizes.addAll(List.of(large, i));
        }
        Map<String, byte[]> contents = store(sizes);
        long before = Counters.read(transport + ".file_bytes");
        fetch(0, sizes.size(), null);
        expect(contents);
        // The sender counts a part after the kernel has passed it on.
        stopAndFindNoLeak();
        long moved = Counters.read(transport + ".file_bytes") - before;
        long all = 3L * OutgoingChunk.MAX_FILES * large;
        // What a full socket refuses is copied.
        assertTrue(transport.equals("tcp") ? moved > 0 && moved <= all : moved == all,
                   moved + " of " + all);
    }

    @Test
    void copiesLargeBlocksOffTheEventLoopWhereThePeerMayNotReadFiles() throws Exception {
        start("posix");
        Map<String, byte[]> contents = store(List.of(3 << 20));
        long before = Counters.read("mapped.bytes");
        fetch(0, 1, null);
        expect(contents);
        // Three whole buffers. The few bytes that remain go eagerly.
        assertEquals(3 * (OutgoingChunk.BUFFER_SIZE - Segments.TABLE_SIZE),
                     Counters.read("mapped.bytes") - before);
    }

    @Test
    void servesABlockThatIsNotInThePageCache() throws Exception {
        start("shm");
        // A hole that nobody has read has no pages.
        File file = folder.resolve("sparse").toFile();
        try (RandomAccessFile data = new RandomAccessFile(file, "rw")) {
            data.setLength(3 << 20);
        }
        blocks.put(name(0), new FileSegmentManagedBuffer(conf, file, 7, 2 << 20));
        long before = Counters.read("shm.file_bytes");
        fetch(0, 1, null);
        expect(Map.of(name(0), new byte[2 << 20]));
        assertEquals(2 << 20, Counters.read("shm.file_bytes") - before);
    }

    @ParameterizedTest
    @CsvSource({"0,4096", "4097,8192", "524288,524288", "524289,1048576", "2097216,2621440"})
    void aBufferIsLittleLargerThanItsChunk(int length, int size) {
        assertEquals(size, BufferPool.sizeFor(length));
    }

    @Test
    void batchesSmallBlocksAndSplitsLongRequests() throws Exception {
        start("shm");
        Map<String, byte[]> contents = store(new Random(1).ints(25_000, 0, 40).boxed().toList());
        long before = Counters.read("rendezvous.sends");
        fetch(0, 25_000, null);
        expect(contents);
        assertEquals(3, Counters.read("rendezvous.sends") - before);
    }

    @Test
    void streamsABlockOver2GibThroughAFewBuffers() throws Exception {
        start("shm");
        long size = (2L << 30) + 12_345;
        Path file = folder.resolve("sparse");
        CRC32 expected = new CRC32();
        try (RandomAccessFile data = new RandomAccessFile(file.toFile(), "rw")) {
            for (long offset : new long[] {0, (1L << 31) - 4, size - 8}) {
                data.seek(offset);
                data.writeLong(~offset);
            }
            ByteBuffer part = ByteBuffer.allocateDirect(1 << 20);
            for (data.seek(0); data.getChannel().read(part.clear()) > 0;) {
                expected.update(part.flip());
            }
        }
        blocks.put(name(0), new FileSegmentManagedBuffer(conf, file.toFile(), 0, size));
        ChecksumFile download = new ChecksumFile();
        fetch(0, 1, files(unused -> download));
        assertEquals(null, next().failure());
        assertEquals(size, download.size);
        assertEquals(expected.getValue(), download.checksum.getValue());
        assertTrue(ShuffleStatistics.BUFFER_BYTES.get() <= 8 * Wire.CHUNK_SIZE);
    }

    @Test
    void aReleasedBlockCannotBeRead() throws Exception {
        start("shm");
        byte[] bytes = store(List.of(100)).get(name(0));
        fetch(0, 1, null);
        ManagedBuffer block = next().block();
        // It outlives the transport, for a task that is still running.
        fetcher.close();
        assertEquals(ByteBuffer.wrap(bytes), block.nioByteBuffer());
        InputStream stream = block.createInputStream();
        assertEquals(bytes[0] & 0xff, stream.read());
        block.release().release();
        assertThrows(IOException.class, stream::read);
    }

    @ParameterizedTest
    @CsvSource({"missing,10", "missing,500000", "short,10", "short,500000", "memory,10"})
    void aBlockThatCannotBeServedIsLeftToSpark(String fault, int size) throws Exception {
        start("shm");
        Map<String, byte[]> contents = store(List.of(10, size));
        Path path = folder.resolve(fault.equals("short") ? "data" : "missing");
        blocks.put(name(1), fault.equals("memory") ? new NioManagedBuffer(ByteBuffer.allocate(1))
            : new FileSegmentManagedBuffer(conf, path.toFile(), 10, size + 1));
        fetch(1, 1, null);
        assertInstanceOf(LeftToSpark.class, next().failure());
        fetch(0, 1, null);
        expect(Map.of(name(0), contents.get(name(0))));
    }

    @Test
    void servesNothingButShuffleBlocks() throws Exception {
        start("shm");
        store(List.of(10));
        blocks.put("rdd_0_0", blocks.get(name(0)));
        client.fetchBlocks("localhost", 0, "1", new String[] {"rdd_0_0"}, listener, null);
        assertInstanceOf(LeftToSpark.class, next().failure());
    }

    @Test
    void anExecutorWithoutLanewayIsLeftToSpark() throws Exception {
        start("shm");
        client.fetchBlocks("localhost", 0, "2", new String[] {name(0)}, listener, null);
        assertInstanceOf(LeftToSpark.class, next().failure());
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void aServerThatStopsLeavesTheRestToSparkAndNoFile(String transport) throws Exception {
        start(transport);
        store(List.of(20 * Wire.CHUNK_SIZE));
        CountDownLatch begun = new CountDownLatch(1);
        CountDownLatch stopped = new CountDownLatch(1);
        Path download = folder.resolve("download");
        fetch(0, 1, files(fileConf -> {
            begun.countDown();
            await(stopped);
            return new SimpleDownloadFile(download.toFile(), fileConf);
        }));
        begun.await();
        server.close();
        stopped.countDown();
        assertInstanceOf(LeftToSpark.class, next().failure());
        assertFalse(Files.exists(download));
    }

    @Test
    void aSilentServerTimesOut() throws Exception {
        conf = confWithTimeout("1s");
        store(List.of(10));
        CountDownLatch thaw = new CountDownLatch(1);
        resolver = name -> {
            await(thaw);
            return blocks.get(name);
        };
        start("shm");
        fetch(0, 1, null);
        assertInstanceOf(LeftToSpark.class, next().failure());
        thaw.countDown();
    }

    @ParameterizedTest
    @ValueSource(ints = {0, 3, 8})
    void aMalformedReplyIsLeftToSpark(int length) throws Exception {
        start("shm");
        server.worker.setAmRecvHandler(Wire.FETCH, (header, size, data, reply) -> {
            server.wire.send(reply, Wire.CHUNK, Wire.fetchNumber(header, size),
                             server.pool.copyOf(ByteBuffer.allocate(8).putLong(-5).array()), length,
                             UcpConstants.UCP_AM_SEND_FLAG_EAGER, failure -> {});
            return STATUS.UCS_OK;
        });
        fetch(0, 1, null);
        assertInstanceOf(LeftToSpark.class, next().failure());
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void anIdleTransportUsesNoCpuAndCanFreeItsBuffers(String transport) throws Exception {
        start(transport);
        Map<String, byte[]> contents = store(List.of(3 << 20));
        fetch(0, 1, null);
        expect(contents);
        while (!server.pool.isEmpty() || !fetcher.pool.isEmpty()) {
            server.freeIdleBuffers();
            fetcher.freeIdleBuffers();
            Thread.sleep(10);
        }
        assertEquals(0, ShuffleStatistics.BUFFER_BYTES.get());
        List<Thread> threads = eventLoops();
        assertEquals(2, threads.size());
        // A loop that spins never has such a pause, and the test runs out of time.
        long before;
        do {
            before = cpuNanos(threads);
            TimeUnit.MILLISECONDS.sleep(500);
        } while (cpuNanos(threads) != before);
    }

    @ParameterizedTest
    @ValueSource(strings = {"spark.network.crypto.enabled", "spark.ssl.rpc.enabled",
                            "spark.authenticate.enableSaslEncryption",
                            "spark.shuffle.service.enabled"})
    void namesASettingThatItCannotHonour(String key) {
        assertTrue(Installation.findObstacle(new SparkConf(false).set(key, "false")).isEmpty());
        assertTrue(Installation.findObstacle(new SparkConf(false).set(key, "true")).orElseThrow()
            .contains(key));
    }

    private static List<Thread> eventLoops() {
        return Thread.getAllStackTraces().keySet().stream()
            .filter(thread -> thread.getName().startsWith("laneway-loop")).toList();
    }

    @SuppressWarnings("deprecation") // Java 17 has no threadId.
    private static long cpuNanos(List<Thread> threads) {
        return threads.stream().mapToLong(Thread::getId)
            .map(ManagementFactory.getThreadMXBean()::getThreadCpuTime).sum();
    }

    private static void await(CountDownLatch latch) {
        try {
            assertTrue(latch.await(100, TimeUnit.SECONDS));
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }

    /** A download that keeps only a checksum, so that the test needs no 2 GiB of disk. */
    private static final class ChecksumFile implements DownloadFile, DownloadFileWritableChannel {
        final CRC32 checksum = new CRC32();
        long size;

        @Override
        public int write(ByteBuffer bytes) {
            int length = bytes.remaining();
            size += length;
            checksum.update(bytes);
            return length;
        }

        @Override
        public ManagedBuffer closeAndRead() {
            return new NioManagedBuffer(ByteBuffer.allocate(0));
        }

        @Override
        public DownloadFileWritableChannel openForWriting() {
            return this;
        }

        @Override
        public boolean delete() {
            return true;
        }

        @Override
        public String path() {
            return "checksum";
        }

        @Override
        public boolean isOpen() {
            return true;
        }

        @Override
        public void close() {}
    }
}
