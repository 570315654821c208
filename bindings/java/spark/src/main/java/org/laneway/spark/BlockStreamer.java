package org.laneway.spark;

import java.io.IOException;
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

    /** Only a map task's output is: a block of it, or a range of blocks. */
    static boolean isServed(String name) {
        return name.startsWith("shuffle_");
    }

    boolean isDone() {
        return next == names.length && remaining == 0;
    }

    /** Adds the next part of the stream. */
    void fill(OutgoingChunk chunk) throws IOException {
        while (!isDone() && !chunk.isFull()) {
            if (remaining == 0) {
                block = find(names[next++]);
                position = block.getOffset();
                remaining = block.getLength();
                chunk.addLength(remaining);
            } else {
                int taken = chunk.addBytes(block.getFile(), position, remaining);
                position += taken;
                remaining -= taken;
            }
        }
        chunk.listCopied();
    }

    private FileSegmentManagedBuffer find(String name) throws IOException {
        if (!isServed(name)) {
            throw new IOException("Only shuffle blocks are served");
        }
        ManagedBuffer found = blocks.apply(name);
        if (found instanceof FileSegmentManagedBuffer && found.size() >= 0) {
            return (FileSegmentManagedBuffer) found;
        }
        found.release();
        throw new IOException(name + " is not a part of a file");
    }
}
