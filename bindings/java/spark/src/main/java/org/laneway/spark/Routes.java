package org.laneway.spark;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Knows which executors Laneway reaches. Making contact means asking the driver for an address and
 * getting an answer from there, and either may take minutes to fail. So fetches wait for a first
 * contact only briefly, and once that has been in vain they never wait again: they take Spark's
 * transport while contact is made in the background.
 */
final class Routes {
    interface Directory {
        /** May block. Null if that executor is gone or does not run Laneway. */
        ExecutorAddress find(String executorId) throws Exception;
    }

    private static final Logger LOG = LoggerFactory.getLogger(Routes.class);
    private static final int LOOKUP_THREADS = 4;
    private static final long FIRST_PAUSE_NANOS = TimeUnit.SECONDS.toNanos(1);
    private static final long LONGEST_PAUSE_NANOS = TimeUnit.MINUTES.toNanos(1);

    private final Transport transport;
    private final Directory directory;
    private final Executor lookups = Threads.pool("laneway-lookup", LOOKUP_THREADS);
    private final Map<String, Peer> peers = new HashMap<>();
    private boolean waitedInVain;

    private static final class Peer {
        final String executorId;
        final long firstWanted = System.nanoTime();
        /** Incomplete while fetches wait for the first contact. Null means Spark's transport. */
        CompletableFuture<Route> route = new CompletableFuture<>();
        boolean isContacting;
        /** Before the next attempt. It doubles with each failure in a row. */
        long pauseNanos;
        long failedAt = firstWanted;

        Peer(String executorId) {
            this.executorId = executorId;
        }
    }

    Routes(Transport transport, Directory directory) {
        this.transport = transport;
        this.directory = directory;
    }

    /** Gives null where Spark's transport has to fetch. It neither blocks nor fails. */
    synchronized CompletableFuture<Route> to(String executorId) {
        Peer peer = peers.computeIfAbsent(executorId, this::meet);
        if (peer.route.getNow(null) == null && !peer.isContacting
            && System.nanoTime() - peer.failedAt >= peer.pauseNanos) {
            peer.isContacting = true;
            int count = peers.size();
            lookups.execute(() -> contact(peer, count));
        }
        return peer.route;
    }

    synchronized void onBroken(String executorId, Route route, Throwable cause) {
        Peer peer = peers.get(executorId);
        if (peer.route.getNow(null) == route) {
            fail(peer, cause);
        }
    }

    private Peer meet(String executorId) {
        Peer peer = new Peer(executorId);
        if (waitedInVain) {
            peer.route.complete(null);
        } else {
            Threads.TIMER.schedule(() -> stopWaitingUnlessAnswered(peer),
                                   transport.settings.connectWaitMillis, TimeUnit.MILLISECONDS);
        }
        return peer;
    }

    private synchronized void stopWaitingUnlessAnswered(Peer late) {
        if (late.route.isDone()) {
            return;
        }
        LOG.warn("Laneway has no contact with executor {} after {} ms ({}). From now on, Spark's"
            + " own transport fetches from each executor until that has answered. If this lasts,"
            + " set spark.executorEnv.UCX_TCP_PORT_RANGE to ports that the firewall lets through",
                 late.executorId, transport.settings.connectWaitMillis, Settings.CONNECT_WAIT);
        waitedInVain = true;
        ShuffleStatistics.VAIN_WAIT_MILLIS.add(
            TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - late.firstWanted));
        peers.values().forEach(peer -> peer.route.complete(null));
    }

    private void contact(Peer peer, int peerCount) {
        try {
            ExecutorAddress address = directory.find(peer.executorId);
            if (address == null) {
                onContactEnded(peer, null, null);
            } else {
                new Route(transport, peer.executorId, address, peerCount).connect()
                    .whenComplete((route, cause) -> onContactEnded(peer, route, cause));
            }
        } catch (Throwable t) {
            onContactEnded(peer, null, t);
        }
    }

    private synchronized void onContactEnded(Peer peer, Route route, Throwable cause) {
        peer.isContacting = false;
        if (route == null) {
            fail(peer, cause);
        } else {
            peer.pauseNanos = 0;
            settle(peer, route);
        }
    }

    /** The cause is null if the driver knows no address. */
    private void fail(Peer peer, Throwable cause) {
        if (peer.pauseNanos == 0) {
            report(peer, cause);
        }
        peer.failedAt = System.nanoTime();
        peer.pauseNanos =
            Math.max(FIRST_PAUSE_NANOS, Math.min(2 * peer.pauseNanos, LONGEST_PAUSE_NANOS));
        settle(peer, null);
    }

    private void report(Peer peer, Throwable cause) {
        if (cause != null) {
            LOG.warn("Laneway cannot reach executor {}, so Spark's own transport fetches its"
                + " blocks: {}", peer.executorId, cause.toString());
        } else if (transport.settings.hasShuffleService) {
            LOG.info("Executor {} is gone or does not run Laneway, so its blocks come from the"
                + " shuffle service", peer.executorId);
        } else {
            LOG.warn("Executor {} is gone or does not run Laneway, so Spark's own transport"
                + " fetches from it", peer.executorId);
        }
    }

    private static void settle(Peer peer, Route route) {
        if (!peer.route.complete(route)) {
            peer.route = CompletableFuture.completedFuture(route);
        }
    }
}
