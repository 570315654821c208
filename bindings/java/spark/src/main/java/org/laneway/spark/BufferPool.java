package org.laneway.spark;

import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.openucx.jucx.UcxUtils;
import org.openucx.jucx.ucp.UcpContext;
import org.openucx.jucx.ucp.UcpMemMapParams;
import org.openucx.jucx.ucp.UcpMemory;
import org.openucx.jucx.ucp.UcpRequestParams;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

/**
 * Buffers in a few sizes, for any thread. Laneway allocates them, so a peer on the same machine
 * reads them directly and an adapter needs no registration.
 */
final class BufferPool {
    private static final int MIN_SIZE = 4096;
    /** Sizes double up to this, and then grow by it. */
    private static final int STEP = 512 << 10;
    private static final long MAX_IDLE_BYTES = 256L << 20;
    private static final long MAX_IDLE_NANOS = TimeUnit.SECONDS.toNanos(30);

    private final UcpContext context;
    private final Map<Integer, ArrayDeque<Buffer>> idle = new HashMap<>();
    private long idleBytes;
    private int inUse;
    private long lastTaken;
    private boolean closed;

    /** Goes back to the pool when its last reference is released. */
    final class Buffer {
        private final UcpMemory memory;
        private final ByteBuffer bytes;
        private final UcpRequestParams params;
        private final AtomicInteger references = new AtomicInteger();

        private Buffer(int size) {
            memory = context.memoryMap(new UcpMemMapParams().allocate().setLength(size));
            bytes = UcxUtils.getByteBufferView(memory.getAddress(), size);
            params = new UcpRequestParams().setMemoryHandle(memory)
                .setMemoryType(MEMORY_TYPE.UCS_MEMORY_TYPE_HOST);
            ShuffleStatistics.BUFFER_BYTES.add(size);
        }

        long address() {
            return memory.getAddress();
        }

        UcpRequestParams params() {
            return params;
        }

        /** A view that is valid while the caller holds a reference. */
        ByteBuffer view(int offset, int length) {
            ByteBuffer range = bytes.duplicate();
            range.limit(offset + length).position(offset);
            return range.slice();
        }

        void retain() {
            references.incrementAndGet();
        }

        void release() {
            if (references.decrementAndGet() == 0) {
                giveBack(this);
            }
        }

        private void free() {
            memory.close();
            ShuffleStatistics.BUFFER_BYTES.add(-bytes.capacity());
        }
    }

    /** The pool takes over the context. */
    BufferPool(UcpContext context) {
        this.context = context;
    }

    static int sizeFor(int length) {
        if (length > STEP) {
            return (length + STEP - 1) / STEP * STEP;
        }
        return length <= MIN_SIZE ? MIN_SIZE : Integer.highestOneBit(length - 1) << 1;
    }

    /** A buffer of at least this size, with one reference. */
    synchronized Buffer take(int length) {
        int size = sizeFor(length);
        Buffer buffer = idleOf(size).pollFirst();
        if (buffer == null) {
            buffer = new Buffer(size);
        } else {
            idleBytes -= size;
        }
        inUse++;
        lastTaken = System.nanoTime();
        buffer.retain();
        return buffer;
    }

    Buffer copyOf(byte[] bytes) {
        Buffer buffer = take(bytes.length);
        buffer.view(0, bytes.length).put(bytes);
        return buffer;
    }

    synchronized boolean isEmpty() {
        return inUse == 0 && idleBytes == 0;
    }

    synchronized void freeIfUnused() {
        if (System.nanoTime() - lastTaken > MAX_IDLE_NANOS) {
            freeIdle();
        }
    }

    synchronized void freeIdle() {
        idle.values().forEach(buffers -> buffers.forEach(Buffer::free));
        idle.clear();
        idleBytes = 0;
    }

    /** Tasks may still be reading blocks, so the context lasts until the last buffer is back. */
    synchronized void close() {
        closed = true;
        freeIdle();
        if (inUse == 0) {
            context.close();
        }
    }

    private ArrayDeque<Buffer> idleOf(int size) {
        return idle.computeIfAbsent(size, unused -> new ArrayDeque<>());
    }

    private synchronized void giveBack(Buffer buffer) {
        int size = buffer.bytes.capacity();
        inUse--;
        if (idleBytes + size > MAX_IDLE_BYTES) {
            buffer.free();
        } else {
            // The latest is the likeliest to be in the cache still.
            idleOf(size).addFirst(buffer);
            idleBytes += size;
        }
        if (closed) {
            close();
        }
    }
}
