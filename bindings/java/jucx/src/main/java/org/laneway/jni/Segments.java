package org.laneway.jni;

import java.io.File;
import java.nio.charset.Charset;

/**
 * The data of one send, as parts of files and pieces of memory. Like all of this package it is for
 * Laneway's own use. The files' contents must never change. One thread uses it at a time, and closes
 * it once the send has ended.
 */
public final class Segments implements AutoCloseable {
    // uct_segment_t and UCT_MAX_SEGMENTS
    private static final int ENTRY_SIZE = 40;
    public static final int MAX_COUNT = 32;
    public static final int TABLE_SIZE = MAX_COUNT * ENTRY_SIZE;

    /** What the JVM's own file calls use. */
    private static final Charset PATHS = Charset.forName(System.getProperty("sun.jnu.encoding"));

    private final long table;
    private final int[] descriptors = new int[MAX_COUNT];
    private int count;
    private int files;

    /** Takes the address of {@link #TABLE_SIZE} bytes, a multiple of 8. */
    public Segments(long table) {
        this.table = table;
    }

    public long table() {
        return table;
    }

    public int count() {
        return count;
    }

    public int files() {
        return files;
    }

    public void addMemory(long address, int length) {
        Native.segmentOfMemory(nextEntry(), address, length);
        count++;
    }

    /**
     * Opens the file, and waits for the disk so that the send will not.
     *
     * @return false if it cannot be sent this way; reading it then gives the bytes or the cause
     */
    public boolean addFile(File file, long offset, int length) {
        String path = file.getPath();
        byte[] encoded = path.getBytes(PATHS);
        if (path.indexOf(0) >= 0 || !path.equals(new String(encoded, PATHS))) {
            return false;
        }
        int descriptor = Native.segmentOpen(nextEntry(), encoded, offset, length);
        if (descriptor >= 0) {
            descriptors[files++] = descriptor;
            count++;
        }
        return descriptor >= 0;
    }

    @Override
    public void close() {
        while (files > 0) {
            Native.closeDescriptor(descriptors[--files]);
        }
        count = 0;
    }

    private long nextEntry() {
        if (count == MAX_COUNT) {
            throw new IllegalStateException("A send takes at most " + MAX_COUNT + " segments");
        }
        return table + (long) count * ENTRY_SIZE;
    }
}
