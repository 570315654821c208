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
 * Answers fetches, on the event loop. A chunk is out from when it starts to be filled until the
 * peer has it, and only so many may be out, so a slow peer costs little and holds up nobody else.
 */
final class BlockServer {
    static final int CHUNKS_PER_PEER = 4;
    private static final int CHUNKS_IN_ALL = 64;
    /** Larger chunks go by rendezvous, whose end shows that the peer has taken them. */
    private static final int MAX_EAGER = 16 << 10;
    private static final int MAX_FAILURE_TEXT = 2000;
    private static final Logger LOG = LoggerFactory.getLogger(BlockServer.class);

    private final Transport transport;
    private final Function<String, ManagedBuffer> blocks;
    /** Only those with work. */
    private final Map<UcpEndpoint, Peer> peers = new HashMap<>();
    /** Those that could use another chunk, in the order of their turns. */
    private final Set<Peer> waiting = new LinkedHashSet<>();
    private int chunksOut;
    private boolean closed;

    private static final class Peer {
        final UcpEndpoint endpoint;
        final boolean takesFiles;
        /** Unfinished replies that no disk thread has, oldest first. */
        final ArrayDeque<Reply> replies = new ArrayDeque<>();
        int chunksOut;

        Peer(UcpEndpoint endpoint) {
            this.endpoint = endpoint;
            takesFiles = endpoint.takesFiles();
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

    BlockServer(Transport transport, Function<String, ManagedBuffer> blocks) {
        this.transport = transport;
        this.blocks = blocks;
        transport.worker.setAmRecvHandler(Wire.FETCH, this::onFetch);
    }

    void close() {
        closed = true;
    }

    private int onFetch(long header, long headerSize, UcpAmData data, UcpEndpoint endpoint) {
        long number = Wire.fetchNumber(header, headerSize);
        if (number < 0 || endpoint == null || !data.isDataValid()
            || data.getLength() > Wire.MAX_TEXT) {
            LOG.warn("Dropping a malformed fetch request: {}", data);
            return STATUS.UCS_ERR_INVALID_PARAM;
        }
        String[] names = StandardCharsets.UTF_8
            .decode(UcxUtils.getByteBufferView(data.getDataAddress(), data.getLength()))
            .toString().split("\n", -1);
        Peer peer = peers.computeIfAbsent(endpoint, Peer::new);
        peer.replies.addLast(new Reply(number, new BlockStreamer(blocks, names)));
        schedule(peer);
        return STATUS.UCS_OK;
    }

    /** Takes note of a change to a peer, and hands out what chunks there are. */
    private void schedule(Peer changed) {
        transport.noteActivity();
        update(changed);
        while (!closed && chunksOut < CHUNKS_IN_ALL && !waiting.isEmpty()) {
            Peer peer = waiting.iterator().next();
            Reply reply = peer.replies.removeFirst();
            waiting.remove(peer);
            chunksOut++;
            peer.chunksOut++;
            transport.onDisk(() -> fill(peer, reply), failure -> onFilled(peer, reply, failure));
            update(peer);
        }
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

    private void fill(Peer peer, Reply reply) throws Exception {
        OutgoingChunk chunk = new OutgoingChunk(transport.pool, peer.takesFiles);
        try {
            reply.streamer.fill(chunk);
            reply.chunk = chunk;
        } catch (Throwable t) {
            chunk.release();
            throw t;
        }
    }

    private void onFilled(Peer peer, Reply reply, Throwable failure) {
        if (failure != null) {
            onChunkBack(peer);
            report(peer, reply, failure);
            return;
        }
        if (reply.abandoned) {
            reply.chunk.release();
            onChunkBack(peer);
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
        transport.wire.send(peer.endpoint, reply.number, chunk, flags,
                            refusal -> onSent(peer, reply, length, refusal));
    }

    private void onSent(Peer peer, Reply reply, int length, UcxException failure) {
        if (failure == null) {
            ShuffleStatistics.SERVED_BYTES.add(length);
        } else {
            // The peer is gone, or has given up this fetch and reports that itself.
            reply.abandoned = true;
            peer.replies.remove(reply);
        }
        onChunkBack(peer);
    }

    private void onChunkBack(Peer peer) {
        chunksOut--;
        peer.chunksOut--;
        schedule(peer);
    }

    private void report(Peer peer, Reply reply, Throwable failure) {
        LOG.warn("Cannot serve a shuffle block", failure);
        byte[] text = failure.toString().getBytes(StandardCharsets.UTF_8);
        text = Arrays.copyOf(text, Math.min(text.length, MAX_FAILURE_TEXT));
        transport.wire.send(peer.endpoint, Wire.FAILURE, reply.number, transport.pool.copyOf(text),
                            text.length, UcpConstants.UCP_AM_SEND_FLAG_EAGER, ignored -> {});
    }
}
