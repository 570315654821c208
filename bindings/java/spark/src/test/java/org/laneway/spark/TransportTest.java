package org.laneway.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.zip.CRC32;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileWritableChannel;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;
import org.laneway.Counters;
import org.laneway.jni.Segments;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Blocks arrive as they were written, by every lane. */
class TransportTest extends TransportFixture {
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

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void copiesLargeBlocksOffTheEventLoopWhereThePeerMayNotReadFiles(boolean inContainer)
        throws Exception {
        start(inContainer ? "shm" : "posix");
        if (inContainer) {
            addresses.put("1", new ExecutorAddress(server.address.workers, "pid:[1]", "1"));
        }
        Map<String, byte[]> contents = store(List.of(3 << 20));
        long before = Counters.read("mapped.bytes");
        fetch(0, 1, null);
        expect(contents);
        // Three whole buffers. The few bytes that remain go eagerly.
        assertEquals(3 * (OutgoingChunk.BUFFER_SIZE - Segments.TABLE_SIZE),
                     Counters.read("mapped.bytes") - before);
    }

    @Test
    void encryptsWhatSparkWouldAndReadsItsFilesOffTheEventLoop() throws Exception {
        sparkConf.set("spark.network.crypto.enabled", "true");
        start("tcp");
        Map<String, byte[]> contents = store(List.of(16 << 20, 100));
        long before = Counters.read("tcp.encrypted_rx_bytes");
        fetch(0, 2, null);
        expect(contents);
        // The loops may have read their own classes.
        assertTrue(Cluster.bytesReadByEventLoops() < 4 << 20);
        stopAndFindNoLeak();
        assertTrue(Counters.read("tcp.encrypted_rx_bytes") - before > 16 << 20);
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
        Route route = new Route(fetcher, "1", server.address, 1).connect().get();
        route.fetch(new BlockAssembler(new String[] {"rdd_0_0"}, listener, null, conf,
            (missing, cause) -> listener.onBlockFetchFailure(missing[0], cause)));
        assertTrue(next().failure().getMessage().contains("Only shuffle blocks"));
    }

    @ParameterizedTest
    @CsvSource({"shm,3,3", "tcp,4,1", "tcp,1,4"})
    void everyLoopTakesAShare(String transport, int serving, int fetching) throws Exception {
        sparkConf.set(Settings.THREADS, String.valueOf(serving));
        server = newTransport(transport, "1");
        sparkConf.set(Settings.THREADS, String.valueOf(fetching));
        fetcher = newTransport(transport, "0");
        client = new LanewayClient(fetcher, id -> ExecutorAddress.decode(server.address.encode()),
                                   new FailingClient());
        Set<String> receivers = ConcurrentHashMap.newKeySet();
        onBlock = () -> receivers.add(Thread.currentThread().getName());
        Map<String, byte[]> contents = store(Collections.nCopies(24, 300_000));
        long before = Counters.read("links.opened");
        for (int first = 0; first < 24; first += 2) {
            fetch(first, 2, null);
        }
        expect(contents);
        assertEquals(fetching, receivers.size(), receivers.toString());
        // Both ends count a link.
        assertEquals(2 * Math.max(serving, fetching), Counters.read("links.opened") - before);
    }

    @Test
    void eachDirectionHasItsOwnConnection() throws Exception {
        start("tcp");
        long before = Counters.read("links.opened");
        new Route(fetcher, "1", server.address, 1).connect().get();
        new Route(server, "0", fetcher.address, 1).connect().get();
        assertEquals(4, Counters.read("links.opened") - before);
    }

    @Test
    void aTruncatedAddressIsRefused() throws Exception {
        start("shm");
        byte[] whole = server.address.encode();
        for (int length = 0; length < whole.length; length++) {
            byte[] part = Arrays.copyOf(whole, length);
            assertThrows(IOException.class, () -> ExecutorAddress.decode(part));
        }
    }

    @ParameterizedTest
    @ValueSource(ints = {0, 3, 8})
    void aMalformedReplyIsLeftToSpark(int length) throws Exception {
        start("shm");
        EventLoop loop = server.serving.get(0);
        loop.worker.setAmRecvHandler(Wire.FETCH_WITH_FILES, (header, size, data, reply) -> {
            loop.wire.send(reply, Wire.CHUNK, Wire.fetchNumber(header, size),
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
            server.pool.freeIdle();
            fetcher.pool.freeIdle();
            Thread.sleep(10);
        }
        assertEquals(0, ShuffleStatistics.BUFFER_BYTES.get());
        List<Thread> threads = eventLoops();
        assertEquals(4, threads.size());
        // A loop that spins never has such a pause, and the test runs out of time.
        long before;
        do {
            before = cpuNanos(threads);
            TimeUnit.MILLISECONDS.sleep(500);
        } while (cpuNanos(threads) != before);
    }

    @SuppressWarnings("deprecation") // Java 17 has no threadId.
    private static long cpuNanos(List<Thread> threads) {
        return threads.stream().mapToLong(Thread::getId)
            .map(ManagementFactory.getThreadMXBean()::getThreadCpuTime).sum();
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
