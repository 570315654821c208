package org.openucx.jucx.ucp;

import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import org.openucx.jucx.UcxParams;

/** What a context is for. Request at least one feature. */
public class UcpParams extends UcxParams {
    long features;
    long tagSenderMask;
    long estimatedNumEps;
    final Map<String, String> config = new LinkedHashMap<>();

    public UcpParams() {}

    @Override
    public UcpParams clear() {
        super.clear();
        features = 0;
        tagSenderMask = 0;
        estimatedNumEps = 0;
        config.clear();
        return this;
    }

    /** A hint: the tag bits that name the sender. */
    public UcpParams setTagSenderMask(long tagSenderMask) {
        fieldMask |= UcpConstants.UCP_PARAM_FIELD_TAG_SENDER_MASK;
        this.tagSenderMask = tagSenderMask;
        return this;
    }

    /** Has no effect: threads may always share a context. */
    public UcpParams setMtWorkersShared(boolean mtWorkersShared) {
        return this;
    }

    /** A hint: how many endpoints there will be. */
    public UcpParams setEstimatedNumEps(long estimatedNumEps) {
        fieldMask |= UcpConstants.UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
        this.estimatedNumEps = estimatedNumEps;
        return this;
    }

    /** Allows tagged messages. */
    public UcpParams requestTagFeature() {
        features |= UcpConstants.UCP_FEATURE_TAG;
        return this;
    }

    /** Allows active messages. */
    public UcpParams requestAmFeature() {
        features |= UcpConstants.UCP_FEATURE_AM;
        return this;
    }

    /** Allows put and get. */
    public UcpParams requestRmaFeature() {
        features |= UcpConstants.UCP_FEATURE_RMA;
        return this;
    }

    /** Allows 32-bit atomics, which only a peer in C can issue. */
    public UcpParams requestAtomic32BitFeature() {
        features |= UcpConstants.UCP_FEATURE_AMO32;
        return this;
    }

    /** Allows 64-bit atomics, which only a peer in C can issue. */
    public UcpParams requestAtomic64BitFeature() {
        features |= UcpConstants.UCP_FEATURE_AMO64;
        return this;
    }

    /** Allows a worker to sleep until it has work. */
    public UcpParams requestWakeupFeature() {
        features |= UcpConstants.UCP_FEATURE_WAKEUP;
        return this;
    }

    /** Allows streams. */
    public UcpParams requestStreamFeature() {
        features |= UcpConstants.UCP_FEATURE_STREAM;
        return this;
    }

    /** Allows export and import of mapped memory. */
    public UcpParams requestExportedMemFeature() {
        features |= UcpConstants.UCP_FEATURE_EXPORTED_MEMH;
        return this;
    }

    /** Overrides a setting of the environment. The name has no {@code UCX_} in front. */
    public UcpParams setConfig(String key, String value) {
        config.put(Objects.requireNonNull(key, "key"), Objects.requireNonNull(value, "value"));
        return this;
    }

    /**
     * Laneway's own: encrypts all that leaves the host. A worker's address then holds its key, and
     * is a secret. Listeners and their clients also need a shared key.
     */
    public UcpParams requestEncryption() {
        return setConfig("ENCRYPT", "y");
    }

    /**
     * Laneway's own: turns encryption on, with the key that a listener and its clients share. That
     * is 32 or more random ASCII characters. No message ever shows it.
     */
    public UcpParams setEncryptionKey(String key) {
        return requestEncryption().setConfig("KEY", key);
    }

    /** Laneway's own: the same with the key in a file, which only its owner may be able to read. */
    public UcpParams setEncryptionKeyFile(Path file) {
        return setEncryptionKey("").setConfig("KEY_FILE", file.toString());
    }

    long fields() {
        return fieldMask;
    }
}
