package org.laneway.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.ref.Reference;
import java.lang.reflect.Method;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.SimpleDownloadFile;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucp.UcpContext;
import org.openucx.jucx.ucp.UcpEndpoint;
import org.openucx.jucx.ucp.UcpEndpointParams;
import org.openucx.jucx.ucp.UcpParams;
import org.openucx.jucx.ucp.UcpWorker;
import org.openucx.jucx.ucp.UcpWorkerParams;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** Whatever peers and the driver do, a fetch ends: by Laneway, or else by Spark's own client. */
class FallbackTest extends TransportFixture {
    private void fetchFrom(String executorId) {
        client.fetchBlocks("localhost", 0, executorId, new String[] {name(0)}, listener, null);
    }

    private void fetchUntilLanewayBringsIt(byte[] expected) throws Exception {
        Result result;
        do {
            Thread.sleep(10);
            fetchFrom("1");
            result = next();
        } while (result.failure() instanceof LeftToSpark);
        results.add(result);
        expect(Map.of(name(0), expected));
    }

    private static UcpContext newContext(String transport) {
        return new UcpContext(new UcpParams().requestAmFeature().setConfig("TLS", transport)
            .setConfig("NET_DEVICES", "lo"));
    }

    @Test
    void anExecutorWithoutLanewayIsLeftToSpark() throws Exception {
        start("shm");
        fetchFrom("2");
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

    @ParameterizedTest
    @ValueSource(strings = {Settings.SILENCE_TIMEOUT, "spark.shuffle.io.connectionTimeout"})
    void aSilentServerTimesOut(String key) throws Exception {
        sparkConf.set(key, "1s");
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

    @Test
    void aDriverThatFailsIsAskedAgain() throws Exception {
        byte[] bytes = store(List.of(10)).get(name(0));
        directory = id -> {
            throw new TimeoutException();
        };
        start("shm");
        fetchFrom("1");
        assertInstanceOf(LeftToSpark.class, next().failure());
        directory = addresses::get;
        fetchUntilLanewayBringsIt(bytes);
    }

    @Test
    void aDriverThatIsSilentHoldsUpNoFetch() throws Exception {
        sparkConf.set(Settings.CONNECT_WAIT, "100ms");
        byte[] bytes = store(List.of(10)).get(name(0));
        CountDownLatch thaw = new CountDownLatch(1);
        directory = id -> {
            thaw.await();
            return addresses.get(id);
        };
        start("shm");
        fetchFrom("1");
        assertInstanceOf(LeftToSpark.class, next().failure());
        thaw.countDown();
        fetchUntilLanewayBringsIt(bytes);
    }

    @Test
    void onlyTheFirstExecutorThatDoesNotAnswerIsWaitedFor() throws Exception {
        sparkConf.set(Settings.CONNECT_WAIT, "100ms");
        byte[] bytes = store(List.of(10)).get(name(0));
        start("tcp");
        try (UcpContext context = newContext("tcp")) {
            ByteBuffer packed = context.newWorker(new UcpWorkerParams()).getAddress();
            byte[] silent = new byte[packed.remaining()];
            packed.get(silent);
            directory = id -> id.equals("1") ? server.address
                : ExecutorAddress.ofThisProcess(List.of(silent));
            long before = ShuffleStatistics.VAIN_WAIT_MILLIS.get();
            fetchFrom("2");
            assertInstanceOf(LeftToSpark.class, next().failure());
            assertTrue(ShuffleStatistics.VAIN_WAIT_MILLIS.get() - before >= 100);
            for (int id = 2; id < 50; id++) {
                fetchFrom(String.valueOf(id));
                // It was handed on within the call.
                assertInstanceOf(LeftToSpark.class, results.remove().failure());
            }
            fetchUntilLanewayBringsIt(bytes);
        }
    }

    @Test
    void anAddressThatIsNoWorkersIsLeftToSpark() throws Exception {
        start("shm");
        addresses.put("2", ExecutorAddress.ofThisProcess(List.of(new byte[] {1, 2, 3})));
        fetchFrom("2");
        assertInstanceOf(LeftToSpark.class, next().failure());
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void anExecutorThatHasGoneIsLeftToSpark(String transport) throws Exception {
        start(transport);
        Map<String, byte[]> contents = store(List.of(10));
        fetchFrom("1");
        expect(contents);
        server.close();
        for (int i = 0; i < 3; i++) {
            fetchFrom("1");
            assertInstanceOf(LeftToSpark.class, next().failure());
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"shm", "tcp"})
    void stalledReadersTakeNothingThatOthersNeed(String transport) throws Exception {
        start(transport);
        Map<String, byte[]> contents = store(List.of(5 * Wire.CHUNK_SIZE, 10, 100_000, 100_000));
        int readers = BlockServer.SHARED_CHUNKS / BlockServer.CHUNKS_PER_PEER + 4;
        try (UcpContext context = newContext(transport)) {
            for (int i = 0; i < readers; i++) {
                askAndStall(context.newWorker(new UcpWorkerParams()));
            }
            long shared = (long) BlockServer.SHARED_CHUNKS * OutgoingChunk.BUFFER_SIZE;
            while (ShuffleStatistics.BUFFER_BYTES.get() < shared) {
                Thread.sleep(1);
            }
            fetch(0, 4, null);
            expect(contents);
            fetcher.close();
            assertTrue(ShuffleStatistics.BUFFER_BYTES.get() <= shared + 8 * Wire.CHUNK_SIZE);
        }
    }

    /** Asks for the first block, and makes no more progress once a chunk is announced. */
    private void askAndStall(UcpWorker reader) throws Exception {
        AtomicInteger announced = new AtomicInteger();
        reader.setAmRecvHandler(Wire.CHUNK, (header, size, data, reply) -> {
            announced.incrementAndGet();
            return STATUS.UCS_INPROGRESS;
        });
        UcpEndpoint endpoint = reader.newEndpoint(
            new UcpEndpointParams().setUcpAddress(ByteBuffer.wrap(server.address.workers.get(0))));
        byte[] request = name(0).getBytes(StandardCharsets.UTF_8);
        ByteBuffer message = ByteBuffer.allocateDirect(Long.BYTES + request.length);
        long start = UcxUtils.getAddress(message);
        message.putLong(1).put(request);
        endpoint.sendAmNonBlocking(Wire.FETCH_WITH_FILES, start, Long.BYTES, start + Long.BYTES,
                                   request.length, UcpConstants.UCP_AM_SEND_FLAG_REPLY, null);
        while (announced.get() == 0) {
            reader.progress();
            Thread.sleep(1);
        }
        Reference.reachabilityFence(message);
    }

    @Test
    void mergedChunksGoToSparkAndAreNoFallback() throws Exception {
        start("shm");
        long before = ShuffleStatistics.FALLBACK_BLOCKS.get();
        client.fetchBlocks("localhost", 0, "shuffle-push-merger",
                           new String[] {"shuffleChunk_0_0_0_0"}, listener, null);
        assertInstanceOf(LeftToSpark.class, results.remove().failure());
        assertEquals(before, ShuffleStatistics.FALLBACK_BLOCKS.get());
    }

    /** What it inherited would throw, or use a connection factory that it does not have. */
    @Test
    void theClientPassesOnEveryCallOfSparks() throws Exception {
        for (Method method : BlockStoreClient.class.getMethods()) {
            if (method.getDeclaringClass() == BlockStoreClient.class) {
                assertEquals(LanewayClient.class, LanewayClient.class
                    .getMethod(method.getName(), method.getParameterTypes()).getDeclaringClass(),
                             method.getName());
            }
        }
    }
}
