package org.laneway.spark;

import com.codahale.metrics.MetricSet;
import java.io.IOException;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import org.apache.spark.network.BlockTransferService;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.BlockPushingListener;
import org.apache.spark.network.shuffle.BlockStoreClient;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.MergeFinalizerListener;
import org.apache.spark.network.shuffle.MergedBlocksMetaListener;
import org.apache.spark.network.shuffle.checksum.Cause;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * What Spark's reader fetches with. Blocks that Laneway cannot bring go to Spark's own client,
 * which asks the executor or its shuffle service, retries as configured, and reports a loss as the
 * fetch failure that Spark expects. All else that a client does is that client's too.
 */
final class LanewayClient extends BlockStoreClient {
    private static final Logger LOG = LoggerFactory.getLogger(LanewayClient.class);

    private final Transport transport;
    private final Routes routes;
    private final BlockStoreClient spark;
    /** Spark's client blocks while it connects, which must not hold up Laneway's threads. */
    private final Executor fallbacks =
        Executors.newCachedThreadPool(Threads.daemons("laneway-fallback"));

    /** One call of {@link #fetchBlocks}. */
    private final class Request {
        final String host;
        final int port;
        final String executorId;
        final BlockFetchingListener listener;
        final DownloadFileManager files;

        Request(String host, int port, String executorId, BlockFetchingListener listener,
                DownloadFileManager files) {
            this.host = host;
            this.port = port;
            this.executorId = executorId;
            this.listener = listener;
            this.files = files;
        }

        void fetch(Route route, String[] blockIds) {
            for (int start = 0; start < blockIds.length; start += Wire.MAX_BLOCKS) {
                String[] part = Arrays.copyOfRange(
                    blockIds, start, Math.min(blockIds.length, start + Wire.MAX_BLOCKS));
                route.fetch(new BlockAssembler(
                    part, listener, files, transport.settings.transportConf,
                    (missing, cause) -> onFailure(route, missing, cause)));
            }
        }

        void onFailure(Route route, String[] missing, Throwable cause) {
            if (cause instanceof BlockFetcher.UnreachableException) {
                routes.onBroken(executorId, route, cause);
            } else {
                LOG.warn("Laneway could not fetch {} blocks from executor {}, so Spark's own"
                    + " transport will try: {}", missing.length, executorId, cause.toString());
            }
            fallbacks.execute(() -> fallBack(missing));
        }

        void fallBack(String[] blockIds) {
            ShuffleStatistics.FALLBACK_BLOCKS.add(blockIds.length);
            try {
                spark.fetchBlocks(host, port, executorId, blockIds, listener, files);
            } catch (RuntimeException e) {
                Arrays.stream(blockIds).forEach(id -> listener.onBlockFetchFailure(id, e));
            }
        }
    }

    LanewayClient(Transport transport, Routes.Directory directory, BlockStoreClient spark) {
        this.transport = transport;
        this.spark = spark;
        routes = new Routes(transport, directory);
    }

    @Override
    public void fetchBlocks(String host, int port, String executorId, String[] blockIds,
                            BlockFetchingListener listener, DownloadFileManager files) {
        // Such as the merged chunks of push-based shuffle, which only a shuffle service has.
        if (blockIds.length == 0 || !Arrays.stream(blockIds).allMatch(BlockStreamer::isServed)) {
            spark.fetchBlocks(host, port, executorId, blockIds, listener, files);
            return;
        }
        Request request = new Request(host, port, executorId, listener, files);
        CompletableFuture<Route> contact = routes.to(executorId);
        contact.thenAcceptAsync(route -> {
            if (route == null) {
                request.fallBack(blockIds);
            } else {
                request.fetch(route, blockIds);
            }
        }, contact.isDone() ? Runnable::run : fallbacks);
    }

    @Override
    public void pushBlocks(String host, int port, String[] blockIds, ManagedBuffer[] buffers,
                           BlockPushingListener listener) {
        spark.pushBlocks(host, port, blockIds, buffers, listener);
    }

    @Override
    public void getMergedBlockMeta(String host, int port, int shuffleId, int shuffleMergeId,
                                   int reduceId, MergedBlocksMetaListener listener) {
        spark.getMergedBlockMeta(host, port, shuffleId, shuffleMergeId, reduceId, listener);
    }

    @Override
    public void finalizeShuffleMerge(String host, int port, int shuffleId, int shuffleMergeId,
                                     MergeFinalizerListener listener) {
        spark.finalizeShuffleMerge(host, port, shuffleId, shuffleMergeId, listener);
    }

    @Override
    public boolean removeShuffleMerge(String host, int port, int shuffleId, int shuffleMergeId) {
        return spark.removeShuffleMerge(host, port, shuffleId, shuffleMergeId);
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

    /** The block manager closes its transfer service by itself, but not the service's client. */
    @Override
    public void close() throws IOException {
        transport.close();
        if (!(spark instanceof BlockTransferService)) {
            spark.close();
        }
    }
}
