package org.laneway.spark;

import java.nio.ByteBuffer;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpEndpoint;

/**
 * The shuffle's active messages. Each has the number of its ping or fetch as its header.
 *
 * <pre>
 * fetcher                              server
 *    PING                            -->
 *                                    &lt;-- PONG
 *    FETCH (block names, one a line) -->
 *                                    &lt;-- CHUNK, CHUNK, ...
 *                                    &lt;-- FAILURE (text), in place of the remaining chunks
 * </pre>
 *
 * The chunks make one stream: for each block its length in 8 bytes, then its bytes. So many small
 * blocks share a chunk, and a block of any size spans several. No length is split over two chunks.
 */
final class Wire {
    static final int FETCH = 0;
    static final int CHUNK = 1;
    static final int FAILURE = 2;
    static final int PING = 3;
    static final int PONG = 4;
    /** A FETCH by a process that can open the server's files, if they share a host. */
    static final int FETCH_WITH_FILES = 5;

    static final int CHUNK_SIZE = 4 << 20;
    static final int MAX_TEXT = 1 << 20;
    /** Spark's block names have fewer than 70 characters, so this many fit in that. */
    static final int MAX_BLOCKS = 10_000;

    /** The binding copies it during each send, and only one event loop sends. */
    private final ByteBuffer header = ByteBuffer.allocateDirect(Long.BYTES);
    private final long headerAddress = UcxUtils.getAddress(header);

    /** The number in a header, or -1, which no fetch has, if the header is not one of ours. */
    static long fetchNumber(long headerAddress, long headerSize) {
        return headerSize == Long.BYTES
            ? UcxUtils.getByteBufferView(headerAddress, headerSize).getLong() : -1;
    }

    /** Sends a message without data. */
    void send(UcpEndpoint endpoint, int message, long number, long flags,
              Completion.Listener listener) {
        header.putLong(0, number);
        new Completion(listener).start(callback -> endpoint.sendAmNonBlocking(
            message, headerAddress, Long.BYTES, 0, 0, flags, callback));
    }

    /** Sends the start of a buffer, takes over the caller's reference, and reports once. */
    void send(UcpEndpoint endpoint, int message, long number, BufferPool.Buffer buffer, int length,
              long flags, Completion.Listener listener) {
        header.putLong(0, number);
        new Completion(failure -> {
            buffer.release();
            listener.onEnd(failure);
        }).start(callback -> endpoint.sendAmNonBlocking(message, headerAddress, Long.BYTES,
            buffer.address(), length, flags, callback, buffer.params()));
    }

    /** The same for a chunk. */
    void send(UcpEndpoint endpoint, long number, OutgoingChunk chunk, long flags,
              Completion.Listener listener) {
        if (chunk.segments.files() == 0) {
            send(endpoint, CHUNK, number, chunk.buffer, chunk.length(), flags, listener);
            return;
        }
        header.putLong(0, number);
        new Completion(failure -> {
            chunk.release();
            listener.onEnd(failure);
        }).start(callback -> endpoint.sendAmSegments(CHUNK, headerAddress, Long.BYTES,
            chunk.segments, flags, callback, chunk.buffer.params()));
    }
}
