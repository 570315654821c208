package org.laneway.spark;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpAmData;
import org.openucx.jucx.ucp.UcpConstants;
import org.openucx.jucx.ucp.UcpEndpoint;
import org.openucx.jucx.ucp.UcpEndpointParams;
import org.openucx.jucx.ucs.UcsConstants.STATUS;

/**
 * Asks peers for blocks and receives the chunks, on the event loop. Spark's reader bounds the bytes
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

    private final Transport transport;
    private final long timeoutMillis;
    private final Map<String, Peer> peers = new HashMap<>();
    private final Map<Long, Fetch> fetches = new HashMap<>();
    private long lastNumber;

    private static final class Peer {
        final String name;
        UcpEndpoint endpoint;
        int fetches;
        long lastHeard;

        Peer(String name) {
            this.name = name;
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

    BlockFetcher(Transport transport, long timeoutMillis) {
        this.transport = transport;
        this.timeoutMillis = timeoutMillis;
        transport.worker.setAmRecvHandler(Wire.CHUNK, this::onChunk);
        transport.worker.setAmRecvHandler(Wire.FAILURE, this::onFailure);
    }

    boolean isBusy() {
        return !fetches.isEmpty();
    }

    void fetch(String peerName, byte[] address, BlockAssembler assembler) {
        byte[] request = String.join("\n", assembler.names).getBytes(StandardCharsets.UTF_8);
        Peer peer;
        BufferPool.Buffer buffer;
        try {
            if (request.length > Wire.MAX_TEXT) {
                throw new IOException("The names of the blocks exceed 1 MiB; ask for fewer");
            }
            peer = connect(peerName, address);
            buffer = transport.pool.copyOf(request);
        } catch (IOException | UcxException e) {
            assembler.fail(e);
            return;
        }
        Fetch fetch = new Fetch(++lastNumber, peer, assembler);
        fetches.put(fetch.number, fetch);
        if (peer.fetches++ == 0) {
            peer.lastHeard = System.nanoTime();
        }
        transport.noteActivity();
        long flags = UcpConstants.UCP_AM_SEND_FLAG_REPLY | UcpConstants.UCP_AM_SEND_FLAG_EAGER;
        transport.wire.send(peer.endpoint, Wire.FETCH, fetch.number, buffer, request.length, flags,
                            failure -> {
                                if (failure != null) {
                                    disconnect(peer, failure.getMessage());
                                }
                            });
    }

    /** A peer that is frozen or cut off gives no error, only silence. */
    void failStalled() {
        long now = System.nanoTime();
        for (Peer peer : List.copyOf(peers.values())) {
            if (peer.fetches > 0 && timeoutMillis > 0
                && TimeUnit.NANOSECONDS.toMillis(now - peer.lastHeard) > timeoutMillis) {
                disconnect(peer, "nothing came for " + timeoutMillis
                    + " ms (spark.shuffle.io.connectionTimeout)");
            }
        }
    }

    void close() {
        List.copyOf(peers.values()).forEach(peer -> disconnect(peer, "Laneway is stopping"));
    }

    private Peer connect(String name, byte[] address) throws UnreachableException {
        Peer known = peers.get(name);
        if (known != null) {
            return known;
        }
        Peer peer = new Peer(name);
        try {
            peer.endpoint = transport.worker.newEndpoint(new UcpEndpointParams()
                .setUcpAddress(ByteBuffer.wrap(address)).setName("executor " + name)
                .setPeerErrorHandlingMode()
                .setErrorHandler((endpoint, status, message) -> disconnect(peer, message)));
        } catch (UcxException e) {
            throw new UnreachableException(e.getMessage());
        }
        peers.put(name, peer);
        return peer;
    }

    private void disconnect(Peer peer, String reason) {
        if (peers.remove(peer.name, peer)) {
            UnreachableException cause = new UnreachableException(reason);
            fetches.values().stream().filter(fetch -> fetch.peer == peer).toList()
                .forEach(fetch -> fetch.end(cause));
            peer.endpoint.closeNonBlockingForce();
        }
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
            peer.lastHeard = System.nanoTime();
            transport.noteActivity();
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
            Chunk chunk = new Chunk(transport.pool.take(length), length);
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
            }).start(callback -> transport.worker.recvAmDataNonBlocking(
                data.getDataHandle(), chunk.buffer.address(), length, callback,
                chunk.buffer.params()));
        }

        private void assemble(Chunk chunk) throws IOException {
            if (!assembler.writesToDisk()) {
                consume(chunk);
                return;
            }
            writing = true;
            transport.onDisk(() -> consume(chunk), diskFailure -> {
                writing = false;
                if (ended) {
                    assembler.fail(failure);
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
            announced.forEach(data -> transport.worker.amDataRelease(data.getDataHandle()));
            receiving.stream().filter(chunk -> chunk.arrived)
                .forEach(chunk -> chunk.buffer.release());
            if (cause != null && !writing) {
                assembler.fail(cause);
            }
        }
    }
}
