package org.laneway.spark;

import io.netty.buffer.Unpooled;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.network.buffer.ManagedBuffer;

/**
 * A fetched block, left in the chunks that it arrived in. Spark may release it while a stream is
 * still open, so reads take its lock and fail instead of touching freed memory.
 */
final class PooledBlock extends ManagedBuffer {
    private final List<ByteBuffer> pieces = new ArrayList<>();
    /** The buffer that each piece lies in. */
    private final List<BufferPool.Buffer> chunks = new ArrayList<>();
    private long size;
    private int references = 1;

    synchronized void append(BufferPool.Buffer chunk, ByteBuffer bytes) {
        chunk.retain();
        chunks.add(chunk);
        pieces.add(bytes);
        size += bytes.remaining();
    }

    @Override
    public synchronized long size() {
        return size;
    }

    @Override
    public ByteBuffer nioByteBuffer() throws IOException {
        if (size() > Integer.MAX_VALUE - 8) {
            throw new IOException("A block of " + size() + " bytes must be read as a stream");
        }
        byte[] copy = new byte[(int) size()];
        new DataInputStream(createInputStream()).readFully(copy);
        return ByteBuffer.wrap(copy);
    }

    @Override
    public InputStream createInputStream() {
        return new Reader();
    }

    @Override
    public synchronized ManagedBuffer retain() {
        if (references == 0) {
            throw new IllegalStateException("The block has been released");
        }
        references++;
        return this;
    }

    @Override
    public synchronized ManagedBuffer release() {
        if (references > 0 && --references == 0) {
            chunks.forEach(BufferPool.Buffer::release);
            chunks.clear();
            pieces.clear();
        }
        return this;
    }

    @Override
    public Object convertToNetty() throws IOException {
        return Unpooled.wrappedBuffer(nioByteBuffer());
    }

    /** Spark 4 declares this one. */
    public Object convertToNettyForSsl() throws IOException {
        return convertToNetty();
    }

    private final class Reader extends InputStream {
        private ByteBuffer current = ByteBuffer.allocate(0);
        private int next;
        private long consumed;

        @Override
        public int read() throws IOException {
            synchronized (PooledBlock.this) {
                if (!advance()) {
                    return -1;
                }
                consumed++;
                return current.get() & 0xff;
            }
        }

        @Override
        public int read(byte[] target, int offset, int length) throws IOException {
            if (offset < 0 || length < 0 || length > target.length - offset) {
                throw new IndexOutOfBoundsException(
                    length + " bytes at " + offset + " do not fit in " + target.length);
            }
            synchronized (PooledBlock.this) {
                int done = 0;
                while (done < length && advance()) {
                    int step = Math.min(length - done, current.remaining());
                    current.get(target, offset + done, step);
                    done += step;
                    consumed += step;
                }
                return done == 0 && length > 0 ? -1 : done;
            }
        }

        @Override
        public int available() {
            synchronized (PooledBlock.this) {
                return (int) Math.min(size - consumed, Integer.MAX_VALUE);
            }
        }

        /** Returns false at the end of the block. */
        private boolean advance() throws IOException {
            if (consumed == size) {
                return false;
            }
            if (references == 0) {
                throw new IOException("The block was released before it had been read");
            }
            while (!current.hasRemaining()) {
                current = pieces.get(next++).duplicate();
            }
            return true;
        }
    }
}
