package org.laneway.spark;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpAmData;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucp.UcpEndpoint;
import org.openucx.jucx.ucp.UcpEndpointParams;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * Asks peers for blocks and receives the chunks, on an event loop. Spark's reader bounds the bytes
 * that it asks for in memory. A fetch to disk may be of any size, so it takes chunks only as fast
 * as they are written, and the rest wait at the peer.
 */
final class BlockFetcher {
    /** The connection has failed, as opposed to one fetch on it. */
    static final class UnreachableException extends IOException {
        private static final long serialVersionUID = 1L;

        UnreachableException(String message) {
            super(message);
        }
    }

    /** How many chunks of one fetch may be arriving or awaiting the disk. */
    private static final int WINDOW = 4;

    private final EventLoop loop;
    private final long silenceMillis;
    /** By their workers' addresses. */
    private final Map<ByteBuffer, Peer> peers = new HashMap<>();
    private final Map<Long, Fetch> fetches = new HashMap<>();
    private final Map<Long, Ping> pings = new HashMap<>();
    private long lastNumber;

    private static final class Peer {
        final ByteBuffer address;
        UcpEndpoint endpoint;
        int fetches;
        /** Counted in ticks, so that a pause of this process is not held against the peer. */
        long silentMillis;

        Peer(ByteBuffer address) {
            this.address = address;
        }
    }

    private static final class Ping {
        final Peer peer;
        final Consumer<Throwable> listener;

        Ping(Peer peer, Consumer<Throwable> listener) {
            this.peer = peer;
            this.listener = listener;
        }
    }

    private static final class Chunk {
        final BufferPool.Buffer buffer;
        final int length;
        boolean arrived;

        Chunk(BufferPool.Buffer buffer, int length) {
            this.buffer = buffer;
            this.length = length;
        }
    }

    BlockFetcher(EventLoop loop, long silenceMillis) {
        this.loop = loop;
        this.silenceMillis = silenceMillis;
        loop.worker.setAmRecvHandler(Wire.PONG, this::onPong);
        loop.worker.setAmRecvHandler(Wire.CHUNK, this::onChunk);
        loop.worker.setAmRecvHandler(Wire.FAILURE, this::onFailure);
    }

    boolean isBusy() {
        return !fetches.isEmpty();
    }

    /** Connects if need be. The listener gets null once the worker has answered, or the failure. */
    void ping(byte[] address, Consumer<Throwable> listener) {
        Peer peer;
        try {
            peer = peers.computeIfAbsent(ByteBuffer.wrap(address), this::connect);
        } catch (UcxException e) {
            listener.accept(e);
            return;
        }
        pings.put(++lastNumber, new Ping(peer, listener));
        loop.wire.send(peer.endpoint, Wire.PING, lastNumber, UcpConstants.UCP_AM_SEND_FLAG_REPLY,
                       failure -> disconnectIfFailed(peer, failure));
    }

    /** Needs a connection that {@link #ping} has made, so that it never waits for one. */
    void fetch(byte[] address, boolean opensFiles, BlockAssembler assembler) {
        byte[] request = String.join("\n", assembler.names).getBytes(StandardCharsets.UTF_8);
        Peer peer = peers.get(ByteBuffer.wrap(address));
        BufferPool.Buffer buffer;
        try {
            if (peer == null) {
                throw new UnreachableException("the connection has ended");
            }
            if (request.length > Wire.MAX_TEXT) {
                throw new IOException("The names of the blocks exceed 1 MiB; ask for fewer");
            }
            buffer = loop.pool.copyOf(request);
        } catch (IOException | UcxException e) {
            assembler.fail(e);
            return;
        }
        Fetch fetch = new Fetch(++lastNumber, peer, assembler);
        fetches.put(fetch.number, fetch);
        if (peer.fetches++ == 0) {
            peer.silentMillis = 0;
        }
        loop.keepTicking();
        long flags = UcpConstants.UCP_AM_SEND_FLAG_REPLY | UcpConstants.UCP_AM_SEND_FLAG_EAGER;
        loop.wire.send(peer.endpoint, opensFiles ? Wire.FETCH_WITH_FILES : Wire.FETCH, fetch.number,
                       buffer, request.length, flags, failure -> disconnectIfFailed(peer, failure));
    }

    /**
     * A peer that is frozen or cut off gives no error, only silence. Its endpoint stays open, so
     * that a ping finds out when it is back.
     */
    void tick() {
        for (Peer peer : new ArrayList<>(peers.values())) {
            if (peer.fetches > 0 && peer.silentMillis >= silenceMillis) {
                endFetches(peer, new UnreachableException("nothing came for " + silenceMillis
                    + " ms (" + Settings.SILENCE_TIMEOUT + ")"));
            }
            peer.silentMillis += EventLoop.TICK_MILLIS;
        }
    }

    void close() {
        new ArrayList<>(peers.values()).forEach(peer -> disconnect(peer, "Laneway is stopping"));
    }

    private Peer connect(ByteBuffer address) {
        Peer peer = new Peer(address);
        peer.endpoint = loop.worker.newEndpoint(new UcpEndpointParams()
            .setUcpAddress(address.duplicate()).setName("executor").setPeerErrorHandlingMode()
            .setErrorHandler((endpoint, status, message) -> disconnect(peer, message)));
        return peer;
    }

    private void disconnectIfFailed(Peer peer, UcxException failure) {
        if (failure != null) {
            disconnect(peer, failure.getMessage());
        }
    }

    private void disconnect(Peer peer, String reason) {
        if (!peers.remove(peer.address, peer)) {
            return;
        }
        UnreachableException cause = new UnreachableException(reason);
        endFetches(peer, cause);
        for (Long number : new ArrayList<>(pings.keySet())) {
            if (pings.get(number).peer == peer) {
                pings.remove(number).listener.accept(cause);
            }
        }
        peer.endpoint.closeNonBlockingForce();
    }

    private void endFetches(Peer peer, Throwable cause) {
        for (Fetch fetch : new ArrayList<>(fetches.values())) {
            if (fetch.peer == peer) {
                fetch.end(cause);
            }
        }
    }

    private int onPong(long header, long headerSize, UcpAmData data, UcpEndpoint unused) {
        Ping ping = pings.remove(Wire.fetchNumber(header, headerSize));
        if (ping != null) {
            ping.listener.accept(null);
        }
        return STATUS.UCS_OK;
    }

    private int onChunk(long header, long headerSize, UcpAmData data, UcpEndpoint unused) {
        Fetch fetch = fetches.get(Wire.fetchNumber(header, headerSize));
        if (fetch == null) {
            // It was given up. The error makes the server stop too.
            return STATUS.UCS_ERR_CANCELED;
        }
        if (data.getLength() == 0 || data.getLength() > Wire.CHUNK_SIZE) {
            fetch.end(new IOException("The peer sent a chunk of " + data.getLength() + " bytes"));
            return STATUS.UCS_ERR_INVALID_PARAM;
        }
        fetch.announced.addLast(data);
        fetch.advance();
        return STATUS.UCS_INPROGRESS;
    }

    private int onFailure(long header, long headerSize, UcpAmData data, UcpEndpoint unused) {
        Fetch fetch = fetches.get(Wire.fetchNumber(header, headerSize));
        if (fetch != null) {
            boolean readable = data.isDataValid() && data.getLength() <= Wire.MAX_TEXT;
            fetch.end(new IOException("The peer cannot serve a block: " + (!readable ? data
                : StandardCharsets.UTF_8.decode(
                    UcxUtils.getByteBufferView(data.getDataAddress(), data.getLength())))));
        }
        return STATUS.UCS_OK;
    }

    private final class Fetch {
        final long number;
        final Peer peer;
        final BlockAssembler assembler;
        /** Chunks that have no buffer yet, and those that have, each in the order sent. */
        final ArrayDeque<UcpAmData> announced = new ArrayDeque<>();
        final ArrayDeque<Chunk> receiving = new ArrayDeque<>();
        /** A disk thread has the assembler. */
        boolean writing;
        boolean advancing;
        boolean ended;
        Throwable failure;

        Fetch(long number, Peer peer, BlockAssembler assembler) {
            this.number = number;
            this.peer = peer;
            this.assembler = assembler;
        }

        /** Does all that can be done now. A receive that ends at once comes back here. */
        void advance() {
            if (advancing) {
                return;
            }
            advancing = true;
            peer.silentMillis = 0;
            try {
                while (!ended) {
                    if (!writing && assembler.isDone()) {
                        end(null);
                    } else if (!writing && !receiving.isEmpty() && receiving.getFirst().arrived) {
                        assemble(receiving.removeFirst());
                    } else if (!announced.isEmpty() && receiving.size() < WINDOW) {
                        receive();
                    } else {
                        break;
                    }
                }
            } catch (IOException | RuntimeException e) {
                end(e);
            } finally {
                advancing = false;
            }
        }

        private void receive() {
            int length = (int) announced.getFirst().getLength();
            Chunk chunk = new Chunk(loop.pool.take(length), length);
            UcpAmData data = announced.removeFirst();
            receiving.addLast(chunk);
            new Completion(refusal -> {
                chunk.arrived = true;
                if (ended) {
                    chunk.buffer.release();
                } else if (refusal != null) {
                    end(refusal);
                } else {
                    advance();
                }
            }).start(callback -> loop.worker.recvAmDataNonBlocking(
                data.getDataHandle(), chunk.buffer.address(), length, callback,
                chunk.buffer.params()));
        }

        private void assemble(Chunk chunk) throws IOException {
            if (!assembler.writesToDisk()) {
                consume(chunk);
                return;
            }
            writing = true;
            loop.onDisk(() -> consume(chunk), diskFailure -> {
                writing = false;
                if (ended) {
                    reportFailure();
                } else if (diskFailure != null) {
                    end(diskFailure);
                } else {
                    advance();
                }
            });
        }

        private void consume(Chunk chunk) throws IOException {
            try {
                assembler.accept(chunk.buffer, chunk.length);
            } finally {
                chunk.buffer.release();
            }
        }

        /** The cause is null after success. Chunks that are still arriving free themselves. */
        void end(Throwable cause) {
            if (ended) {
                return;
            }
            ended = true;
            failure = cause;
            fetches.remove(number);
            peer.fetches--;
            announced.forEach(data -> loop.worker.amDataRelease(data.getDataHandle()));
            receiving.stream().filter(chunk -> chunk.arrived)
                .forEach(chunk -> chunk.buffer.release());
            if (cause != null && !writing) {
                reportFailure();
            }
        }

        private void reportFailure() {
            if (assembler.writesToDisk()) {
                // It has a file to remove.
                loop.onDisk(() -> assembler.fail(failure), ignored -> {});
            } else {
                assembler.fail(failure);
            }
        }
    }
}
