package org.laneway.spark;

import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.function.Function;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpAmData;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucp.UcpEndpoint;
import org.openucx.jucx.ucs.UcsConstants.STATUS;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Answers fetches, on an event loop. A chunk is out from when it starts to be filled until the peer
 * has it. Peers take turns at a limited number of shared chunks. Stalled readers may hold all of
 * those, so a peer that has none out gets a small chunk of its own.
 */
final class BlockServer {
    static final int CHUNKS_PER_PEER = 4;
    /** For the executor, whose loops divide them. */
    static final int SHARED_CHUNKS = 64;
    /** Larger chunks go by rendezvous, whose end shows that the peer has taken them. */
    private static final int MAX_EAGER = 16 << 10;
    private static final int MAX_FAILURE_TEXT = 2000;
    private static final Logger LOG = LoggerFactory.getLogger(BlockServer.class);

    private final EventLoop loop;
    private final Function<String, ManagedBuffer> blocks;
    /** Only those with work. */
    private final Map<UcpEndpoint, Peer> peers = new HashMap<>();
    /** Those that could use another chunk, in the order of their turns. */
    private final Set<Peer> waiting = new LinkedHashSet<>();
    private int freeSharedChunks;
    private boolean closed;

    private static final class Peer {
        final UcpEndpoint endpoint;
        final boolean takesFiles;
        /** Unfinished replies that no disk thread has, oldest first. */
        final ArrayDeque<Reply> replies = new ArrayDeque<>();
        int chunksOut;

        Peer(UcpEndpoint endpoint, boolean opensFiles) {
            this.endpoint = endpoint;
            takesFiles = endpoint.takesFiles(opensFiles);
        }
    }

    private static final class Reply {
        final long number;
        final BlockStreamer streamer;
        /** From a disk thread to the event loop. */
        OutgoingChunk chunk;
        boolean abandoned;

        Reply(long number, BlockStreamer streamer) {
            this.number = number;
            this.streamer = streamer;
        }
    }

    BlockServer(EventLoop loop, int loopCount, Function<String, ManagedBuffer> blocks) {
        this.loop = loop;
        this.blocks = blocks;
        freeSharedChunks = Math.max(CHUNKS_PER_PEER, SHARED_CHUNKS / loopCount);
        loop.worker.setAmRecvHandler(Wire.PING, this::onPing);
        loop.worker.setAmRecvHandler(Wire.FETCH, (header, size, data, endpoint) ->
            onFetch(Wire.fetchNumber(header, size), data, endpoint, false));
        loop.worker.setAmRecvHandler(Wire.FETCH_WITH_FILES, (header, size, data, endpoint) ->
            onFetch(Wire.fetchNumber(header, size), data, endpoint, true));
    }

    void close() {
        closed = true;
    }

    private int onPing(long header, long headerSize, UcpAmData unused, UcpEndpoint endpoint) {
        if (endpoint != null) {
            loop.wire.send(endpoint, Wire.PONG, Wire.fetchNumber(header, headerSize), 0,
                           ignored -> {});
        }
        return STATUS.UCS_OK;
    }

    private int onFetch(long number, UcpAmData data, UcpEndpoint endpoint, boolean opensFiles) {
        if (number < 0 || endpoint == null || !data.isDataValid()
            || data.getLength() > Wire.MAX_TEXT) {
            LOG.warn("Dropping a malformed fetch request: {}", data);
            return STATUS.UCS_ERR_INVALID_PARAM;
        }
        String[] names = StandardCharsets.UTF_8
            .decode(UcxUtils.getByteBufferView(data.getDataAddress(), data.getLength()))
            .toString().split("\n", -1);
        Peer peer = peers.computeIfAbsent(endpoint, unused -> new Peer(endpoint, opensFiles));
        peer.replies.addLast(new Reply(number, new BlockStreamer(blocks, names)));
        schedule(peer);
        return STATUS.UCS_OK;
    }

    /** Takes note of a change to a peer, and hands out what chunks there are. */
    private void schedule(Peer changed) {
        loop.keepTicking();
        update(changed);
        while (!closed && freeSharedChunks > 0 && !waiting.isEmpty()) {
            startChunk(waiting.iterator().next(), true);
        }
        if (!closed && changed.chunksOut == 0 && !changed.replies.isEmpty()) {
            startChunk(changed, false);
        }
    }

    private void startChunk(Peer peer, boolean isShared) {
        Reply reply = peer.replies.removeFirst();
        waiting.remove(peer);
        freeSharedChunks -= isShared ? 1 : 0;
        peer.chunksOut++;
        loop.onDisk(() -> fill(peer, reply, isShared),
                    failure -> onFilled(peer, reply, isShared, failure));
        update(peer);
    }

    private void update(Peer peer) {
        if (!peer.replies.isEmpty() && peer.chunksOut < CHUNKS_PER_PEER) {
            waiting.add(peer);
        } else {
            waiting.remove(peer);
        }
        if (peer.replies.isEmpty() && peer.chunksOut == 0) {
            peers.remove(peer.endpoint, peer);
        }
    }

    private void fill(Peer peer, Reply reply, boolean isShared) throws Exception {
        OutgoingChunk chunk = new OutgoingChunk(loop.pool, peer.takesFiles, !isShared);
        try {
            reply.streamer.fill(chunk);
            reply.chunk = chunk;
        } catch (Throwable t) {
            chunk.release();
            throw t;
        }
    }

    private void onFilled(Peer peer, Reply reply, boolean isShared, Throwable failure) {
        if (failure != null) {
            onChunkBack(peer, isShared);
            report(peer, reply, failure);
            return;
        }
        if (reply.abandoned) {
            reply.chunk.release();
            onChunkBack(peer, isShared);
            return;
        }
        OutgoingChunk chunk = reply.chunk;
        int length = chunk.length();
        if (!reply.streamer.isDone()) {
            peer.replies.addFirst(reply);
        }
        // The next chunk is read while this one travels.
        schedule(peer);
        long flags = length > MAX_EAGER ? UcpConstants.UCP_AM_SEND_FLAG_RNDV : 0;
        loop.wire.send(peer.endpoint, reply.number, chunk, flags,
                       refusal -> onSent(peer, reply, isShared, length, refusal));
    }

    private void onSent(Peer peer, Reply reply, boolean isShared, int length,
                        UcxException failure) {
        if (failure == null) {
            ShuffleStatistics.SERVED_BYTES.add(length);
        } else {
            // The peer is gone, or has given up this fetch and reports that itself.
            reply.abandoned = true;
            peer.replies.remove(reply);
        }
        onChunkBack(peer, isShared);
    }

    private void onChunkBack(Peer peer, boolean isShared) {
        freeSharedChunks += isShared ? 1 : 0;
        peer.chunksOut--;
        schedule(peer);
    }

    private void report(Peer peer, Reply reply, Throwable failure) {
        LOG.warn("Cannot serve a shuffle block", failure);
        byte[] text = failure.toString().getBytes(StandardCharsets.UTF_8);
        text = Arrays.copyOf(text, Math.min(text.length, MAX_FAILURE_TEXT));
        loop.wire.send(peer.endpoint, Wire.FAILURE, reply.number, loop.pool.copyOf(text),
                       text.length, UcpConstants.UCP_AM_SEND_FLAG_EAGER, ignored -> {});
    }
}
