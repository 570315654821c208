package org.laneway.spark;

import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.util.function.Function;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;

/** Turns the blocks of one fetch into the stream that {@link Wire} describes. */
final class BlockStreamer {
    private final Function<String, ManagedBuffer> blocks;
    private final String[] names;
    private int next;
    private FileSegmentManagedBuffer block;
    private long position;
    private long remaining;

    BlockStreamer(Function<String, ManagedBuffer> blocks, String[] names) {
        this.blocks = blocks;
        this.names = names;
    }

    boolean isDone() {
        return next == names.length && remaining == 0;
    }

    /** Writes the next part of the stream. No file stays open, so a slow peer holds none. */
    void fill(ByteBuffer chunk) throws IOException {
        while (!isDone() && chunk.remaining() >= (remaining == 0 ? Long.BYTES : 1)) {
            if (remaining == 0) {
                block = find(names[next++]);
                position = block.getOffset();
                remaining = block.getLength();
                chunk.putLong(remaining);
            } else {
                read(chunk, (int) Math.min(remaining, chunk.remaining()));
            }
        }
    }

    private FileSegmentManagedBuffer find(String name) throws IOException {
        if (!name.startsWith("shuffle_")) {
            throw new IOException("Only shuffle blocks are served");
        }
        ManagedBuffer found = blocks.apply(name);
        if (found instanceof FileSegmentManagedBuffer segment && segment.getLength() >= 0) {
            return segment;
        }
        found.release();
        throw new IOException(name + " is not a part of a file");
    }

    private void read(ByteBuffer chunk, int length) throws IOException {
        ByteBuffer target = chunk.slice(chunk.position(), length);
        try (FileChannel file = FileChannel.open(block.getFile().toPath())) {
            while (target.hasRemaining()) {
                if (file.read(target, position + target.position()) < 0) {
                    throw new EOFException(block.getFile() + " ends inside " + names[next - 1]);
                }
            }
        }
        chunk.position(chunk.position() + length);
        position += length;
        remaining -= length;
    }
}
