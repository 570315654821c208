package org.laneway.spark;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;

/** The connections to one executor, each between a fetching loop here and a serving one there. */
final class Route {
    /** With few peers, only several connections to each keep all loops busy. */
    private static final int CONNECTIONS_PER_LOOP = 4;

    private final EventLoop[] loops;
    private final byte[][] workers;
    private final boolean opensFiles;
    private final AtomicInteger turn = new AtomicInteger();

    /** {@code peers} is how many executors this one fetches from so far. */
    Route(Transport transport, String executorId, ExecutorAddress address, int peers) {
        int most = Math.max(transport.fetching.size(), address.workers.size());
        int count = Math.max(1, Math.min(most, CONNECTIONS_PER_LOOP * most / peers));
        loops = new EventLoop[count];
        workers = new byte[count][];
        // Executors are numbered in sequence, so their ids spread them evenly over the loops.
        for (int i = 0; i < count; i++) {
            loops[i] = transport.fetching.get(
                Math.floorMod(executorId.hashCode() + i, transport.fetching.size()));
            workers[i] = address.workers.get(Math.floorMod(
                transport.settings.executorId.hashCode() + i, address.workers.size()));
        }
        opensFiles = address.showsItsFiles();
    }

    /** Ends when the executor has answered on every connection, or one has failed. */
    CompletableFuture<Route> connect() {
        CompletableFuture<Route> result = new CompletableFuture<>();
        AtomicInteger unanswered = new AtomicInteger(loops.length);
        for (int i = 0; i < loops.length; i++) {
            EventLoop loop = loops[i];
            byte[] worker = workers[i];
            boolean submitted = loop.submit(() -> loop.fetcher.ping(worker, failure -> {
                if (failure != null) {
                    result.completeExceptionally(failure);
                } else if (unanswered.decrementAndGet() == 0) {
                    result.complete(this);
                }
            }));
            if (!submitted) {
                result.completeExceptionally(stopped());
            }
        }
        return result;
    }

    /** The connections take turns. */
    void fetch(BlockAssembler assembler) {
        int i = Math.floorMod(turn.getAndIncrement(), loops.length);
        if (!loops[i].submit(() -> loops[i].fetcher.fetch(workers[i], opensFiles, assembler))) {
            assembler.fail(stopped());
        }
    }

    private static Exception stopped() {
        return new BlockFetcher.UnreachableException("Laneway has stopped");
    }
}
