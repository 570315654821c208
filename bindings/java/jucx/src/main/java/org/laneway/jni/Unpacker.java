package org.laneway.jni;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;

/** Copies the native files out of the jar, into a folder that only this user can enter. */
final class Unpacker {
    private static final String LIBRARY = "liblaneway_java.so";

    private Unpacker() {}

    static void unpackAndLoad() {
        String platform = System.getProperty("os.name") + "-" + System.getProperty("os.arch");
        Path parent = Paths.get(
            System.getProperty("laneway.tmpdir", System.getProperty("java.io.tmpdir")));
        try (InputStream list = Unpacker.class.getResourceAsStream(platform + "/files")) {
            if (list != null) {
                String[] names = new BufferedReader(
                    new InputStreamReader(list, StandardCharsets.UTF_8)).lines()
                    .toArray(String[]::new);
                Path folder = unpack(platform, names, parent);
                System.load(folder.resolve(LIBRARY).toAbsolutePath().toString());
                return;
            }
        } catch (IOException | UnsatisfiedLinkError cause) {
            UnsatisfiedLinkError error = new UnsatisfiedLinkError(
                "Cannot load Laneway's library from a folder in " + parent + " (" + cause
                + "). If that folder cannot be written or is mounted noexec, name another with"
                + " -Dlaneway.tmpdir=FOLDER. If a system library is missing or too old, install"
                + " it, or build the jar on this system.");
            error.initCause(cause);
            throw error;
        }
        throw new UnsatisfiedLinkError("This jar has no Laneway library for " + platform
            + ". Build it on such a machine, with `mvn verify` in bindings/java.");
    }

    private static Path unpack(String platform, String[] names, Path parent) throws IOException {
        // The files stay until exit, because modules are loaded when they are first needed.
        Path folder = Files.createTempDirectory(parent, "laneway-");
        folder.toFile().deleteOnExit();
        Files.createDirectory(folder.resolve("laneway")).toFile().deleteOnExit();
        for (String name : names) {
            Path target = folder.resolve(name);
            target.toFile().deleteOnExit();
            try (InputStream source = Unpacker.class.getResourceAsStream(platform + "/" + name)) {
                if (source == null) {
                    throw new IOException("the jar lacks " + name);
                }
                Files.copy(source, target);
            }
        }
        return folder;
    }
}
