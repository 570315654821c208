package org.laneway.spark;

import com.codahale.metrics.MetricSet;
import java.io.IOException;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.checksum.Cause;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * What Spark's reader fetches with. Blocks that Laneway cannot bring go to Spark's own client,
 * which retries as configured, and reports a lost executor as the fetch failure that Spark expects.
 */
final class LanewayClient extends BlockStoreClient {
    private static final Logger LOG = LoggerFactory.getLogger(LanewayClient.class);
    /** How long an executor that Laneway could not reach is left to Spark's client. */
    private static final long AVOID_NANOS = TimeUnit.MINUTES.toNanos(1);

    private final Transport transport;
    private final Function<String, byte[]> addressBook;
    private final BlockStoreClient spark;
    private final Map<String, byte[]> addresses = new ConcurrentHashMap<>();
    private final Map<String, Long> unreachableSince = new ConcurrentHashMap<>();
    /** Spark's client blocks while it connects, which must not hold up Laneway's threads. */
    private final Executor fallbacks =
        Executors.newCachedThreadPool(Transport.daemons("laneway-fallback"));

    LanewayClient(Transport transport, Function<String, byte[]> addressBook,
                  BlockStoreClient spark) {
        this.transport = transport;
        this.addressBook = addressBook;
        this.spark = spark;
    }

    @Override
    public void fetchBlocks(String host, int port, String executorId, String[] blockIds,
                            BlockFetchingListener listener, DownloadFileManager files) {
        byte[] address = findAddress(executorId);
        if (address == null) {
            ShuffleStatistics.FALLBACK_BLOCKS.add(blockIds.length);
            spark.fetchBlocks(host, port, executorId, blockIds, listener, files);
            return;
        }
        for (int start = 0; start < blockIds.length; start += Wire.MAX_BLOCKS) {
            String[] part = Arrays.copyOfRange(
                blockIds, start, Math.min(blockIds.length, start + Wire.MAX_BLOCKS));
            transport.fetch(executorId, address, part, listener, files, (missing, cause) -> {
                if (cause instanceof BlockFetcher.UnreachableException) {
                    avoid(executorId);
                }
                LOG.warn("Laneway could not fetch {} blocks from executor {}, so Spark's own"
                    + " transport will try: {}", missing.length, executorId, cause.toString());
                ShuffleStatistics.FALLBACK_BLOCKS.add(missing.length);
                fallbacks.execute(() -> {
                    try {
                        spark.fetchBlocks(host, port, executorId, missing, listener, files);
                    } catch (RuntimeException e) {
                        Arrays.stream(missing).forEach(id -> listener.onBlockFetchFailure(id, e));
                    }
                });
            });
        }
    }

    private byte[] findAddress(String executorId) {
        Long since = unreachableSince.get(executorId);
        if (since != null && System.nanoTime() - since < AVOID_NANOS) {
            return null;
        }
        byte[] address = addresses.get(executorId);
        if (address != null) {
            return address;
        }
        address = addressBook.apply(executorId);
        if (address == null) {
            LOG.warn("Executor {} does not run Laneway or is gone, so Spark's own transport"
                + " fetches from it", executorId);
            avoid(executorId);
        } else {
            addresses.put(executorId, address);
        }
        return address;
    }

    private void avoid(String executorId) {
        long now = System.nanoTime();
        unreachableSince.values().removeIf(since -> now - since >= AVOID_NANOS);
        unreachableSince.put(executorId, now);
        addresses.remove(executorId);
    }

    @Override
    public Cause diagnoseCorruption(String host, int port, String executorId, int shuffleId,
                                    long mapId, int reduceId, long checksum, String algorithm) {
        return spark.diagnoseCorruption(host, port, executorId, shuffleId, mapId, reduceId,
                                        checksum, algorithm);
    }

    @Override
    public void getHostLocalDirs(String host, int port, String[] executorIds,
                                 CompletableFuture<Map<String, String[]>> result) {
        spark.getHostLocalDirs(host, port, executorIds, result);
    }

    @Override
    public MetricSet shuffleMetrics() {
        return spark.shuffleMetrics();
    }

    @Override
    public void setAppAttemptId(String appAttemptId) {
        spark.setAppAttemptId(appAttemptId);
    }

    @Override
    public String getAppAttemptId() {
        return spark.getAppAttemptId();
    }

    /** The block manager closes Spark's client by itself. */
    @Override
    public void close() throws IOException {
        transport.close();
    }
}
