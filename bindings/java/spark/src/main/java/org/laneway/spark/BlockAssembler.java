package org.laneway.spark;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.DownloadFileWritableChannel;
import org.apache.spark.network.util.TransportConf;

/** Turns the stream that {@link Wire} describes back into blocks. One thread uses it at a time. */
final class BlockAssembler {
    interface FailureListener {
        void onFailure(String[] missingBlocks, Throwable cause);
    }

    final String[] names;
    private final BlockFetchingListener listener;
    /** Null unless Spark finds the request too large for memory. */
    private final DownloadFileManager files;
    private final TransportConf conf;
    private final FailureListener onFailure;

    private int delivered;
    private long remaining;
    private PooledBlock inMemory;
    private DownloadFile file;
    private DownloadFileWritableChannel channel;

    BlockAssembler(String[] names, BlockFetchingListener listener, DownloadFileManager files,
                   TransportConf conf, FailureListener onFailure) {
        this.names = names;
        this.listener = listener;
        this.files = files;
        this.conf = conf;
        this.onFailure = onFailure;
    }

    boolean writesToDisk() {
        return files != null;
    }

    boolean isDone() {
        return delivered == names.length;
    }

    /** Takes the next chunk, and keeps references of its own to what it needs. */
    void accept(BufferPool.Buffer chunk, int length) throws IOException {
        ByteBuffer bytes = chunk.view(0, length);
        while (bytes.hasRemaining()) {
            if (remaining == 0) {
                begin(bytes);
            }
            int step = (int) Math.min(remaining, bytes.remaining());
            ByteBuffer piece = chunk.view(bytes.position(), step);
            if (files != null) {
                while (piece.hasRemaining()) {
                    channel.write(piece);
                }
            } else if (step > 0) {
                inMemory.append(chunk, piece);
            }
            bytes.position(bytes.position() + step);
            remaining -= step;
            if (remaining == 0) {
                deliver();
            }
        }
    }

    /** Discards the block in progress, and reports it and those after it. */
    void fail(Throwable cause) {
        if (inMemory != null) {
            inMemory.release();
        }
        if (file != null) {
            try {
                if (channel != null) {
                    channel.close();
                }
            } catch (IOException e) {
                cause.addSuppressed(e);
            }
            file.delete();
        }
        if (!isDone()) {
            onFailure.onFailure(Arrays.copyOfRange(names, delivered, names.length), cause);
        }
    }

    private void begin(ByteBuffer bytes) throws IOException {
        remaining = isDone() || bytes.remaining() < Long.BYTES ? -1 : bytes.getLong();
        if (remaining < 0) {
            throw new IOException("The peer's reply is malformed after " + delivered + " blocks");
        }
        if (files == null) {
            inMemory = new PooledBlock();
        } else {
            file = files.createTempFile(conf);
            channel = file.openForWriting();
        }
    }

    private void deliver() throws IOException {
        ManagedBuffer block = files == null ? inMemory : channel.closeAndRead();
        DownloadFile written = file;
        String name = names[delivered++];
        inMemory = null;
        file = null;
        channel = null;
        ShuffleStatistics.FETCHED_BLOCKS.add(1);
        ShuffleStatistics.FETCHED_BYTES.add(block.size());
        try {
            listener.onBlockFetchSuccess(name, block);
        } catch (RuntimeException e) {
            listener.onBlockFetchFailure(name, e);
        } finally {
            block.release();
            if (written != null && !files.registerTempFileToClean(written)) {
                written.delete();
            }
        }
    }
}
