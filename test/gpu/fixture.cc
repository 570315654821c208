#include "fixture.h"

#include <algorithm>
#include <dlfcn.h>
#include <filesystem>

namespace gpu_test
{

namespace
{

constexpr size_t GUARD = 67;
constexpr uint8_t UNWRITTEN = 0xe7;

std::string vendor_of(const std::string &variant)
{
    return variant.substr(0, variant.find('-'));
}

void skip(const std::string &why)
{
    GTEST_SKIP() << why;
}

const gpu_app_t &find_app(const std::string &variant)
{
    const gpu_app_t *app = gpu_app_find(vendor_of(variant).c_str());
    if (app == nullptr) {
        skip("built without the headers of " + vendor_of(variant));
        abort();
    }
    return *app;
}

/* Once it is loaded by its path, whoever asks for the vendor's soname gets it. */
void load_double(const std::string &variant, const gpu_app_t &app,
                 const gpu_double_control_t **control)
{
    bool is_driver = variant == "ze";
    std::string path = path_of_double(variant, is_driver ? "libze_double.so.1" : app.library);
    if (is_driver) {
        setenv("ZE_ENABLE_ALT_DRIVERS", path.c_str(), 1);
    }
    void *library = dlopen(path.c_str(), RTLD_NOW);
    ASSERT_NE(library, nullptr) << dlerror();
    *control = static_cast<const gpu_double_control_t *>(dlsym(library, "gpu_double_control"));
}

} // namespace

std::string path_of_double(const std::string &folder, const std::string &library)
{
    return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "test/doubles" / folder /
           ".libs" / library;
}

bool on_hardware()
{
    return getenv("LANEWAY_GPU_HARDWARE") != nullptr;
}

Gpu::Gpu(const std::string &variant) : app(find_app(variant))
{
    if (!on_hardware()) {
        load_double(variant, app, &control_);
    } else if (variant != getenv("LANEWAY_GPU_HARDWARE")) {
        skip("it needs the double " + variant);
    }
}

void Gpu::start()
{
    devices = app.start();
    ASSERT_GT(devices, 0) << "no GPU was found";
    app.select(0);
}

void Gpu::stop()
{
    if (devices > 0) {
        app.stop();
    }
    devices = 0;
}

bool Gpu::is(const std::string &vendor) const
{
    return vendor == app.name;
}

bool Gpu::is_double() const
{
    return control_ != nullptr;
}

const gpu_double_control_t &Gpu::control() const
{
    if (control_ == nullptr) {
        skip("it steers a double, and this is hardware");
        abort();
    }
    return *control_;
}

long Gpu::count(const char *name) const
{
    return control().count(name);
}

void Gpu::reset_count(const char *name) const
{
    control().reset_count(name);
}

void Gpu::set_mode(const char *mode, bool is_on) const
{
    control().set_mode(mode, is_on);
}

void Gpu::fail(const char *call, long times, long skip) const
{
    control().fail(call, skip, times);
}

void Gpu::fail_randomly(const char *call, unsigned per_thousand) const
{
    control().fail_randomly(call, per_thousand);
}

const char *Gpu::pick(const char *cuda, const char *rocm, const char *ze) const
{
    return is("cuda") ? cuda : is("rocm") ? rocm : ze;
}

const char *Gpu::export_call() const
{
    return pick("cuIpcGetMemHandle", "hsa_amd_ipc_memory_create", "zeMemGetIpcHandle");
}

const char *Gpu::import_call() const
{
    return pick("cuIpcOpenMemHandle", "hsa_amd_ipc_memory_attach",
                "zeMemAllocDevice of a descriptor");
}

const char *Gpu::copy_call() const
{
    return pick("cuMemcpyAsync", "hsa_amd_memory_async_copy", "zeCommandListAppendMemoryCopy");
}

std::string name_of(Kind kind)
{
    static const char *const names[] = {"device",          "managed",    "pinned", "vmm",
                                        "unshareable vmm", "fabric vmm", "pool",   "shareable pool",
                                        "fabric pool",     "host"};
    return names[static_cast<int>(kind)];
}

bool is_copied(const Gpu &gpu, Kind kind)
{
    return kind != Kind::host && kind != Kind::pinned && !(kind == Kind::managed && gpu.is("rocm"));
}

Block::Block(const Gpu &gpu, Kind kind, size_t size) : gpu_(gpu), kind_(kind), size_(size)
{
    size_t total = size + 2 * GUARD;
    base_ = kind == Kind::host
                ? new uint8_t[total]
                : static_cast<uint8_t *>(gpu.app.allocate(static_cast<gpu_kind_t>(kind), total));
    clear();
}

Block::~Block()
{
    if (kind_ == Kind::host) {
        delete[] base_;
    } else {
        gpu_.app.release(static_cast<gpu_kind_t>(kind_), base_, size_ + 2 * GUARD);
    }
}

uint8_t *Block::data() const
{
    return base_ + GUARD;
}

size_t Block::size() const
{
    return size_;
}

void Block::copy(void *to, const void *from, size_t size) const
{
    if (size == 0) {
        return;
    }
    if (is_copied(gpu_, kind_)) {
        gpu_.app.copy(to, from, size);
    } else {
        memcpy(to, from, size);
    }
}

Block &Block::fill(uint64_t seed, size_t position)
{
    std::vector<uint8_t> bytes(size_);
    fill_pattern(bytes.data(), size_, seed, position);
    copy(data(), bytes.data(), size_);
    return *this;
}

Block &Block::clear()
{
    std::vector<uint8_t> bytes(size_ + 2 * GUARD, UNWRITTEN);
    copy(base_, bytes.data(), bytes.size());
    return *this;
}

std::vector<uint8_t> Block::read() const
{
    std::vector<uint8_t> bytes(size_);
    copy(bytes.data(), data(), size_);
    return bytes;
}

testing::AssertionResult Block::holds(uint64_t seed, size_t length, size_t position) const
{
    std::vector<uint8_t> bytes(size_ + 2 * GUARD);
    copy(bytes.data(), base_, bytes.size());
    auto is_written = [](uint8_t byte) { return byte != UNWRITTEN; };
    const uint8_t *start = bytes.data();
    if (std::any_of(start, start + GUARD, is_written) ||
        std::any_of(start + GUARD + length, start + bytes.size(), is_written)) {
        return testing::AssertionFailure() << "bytes outside the first " << length << " changed";
    }
    return has_pattern(start + GUARD, length, seed, position);
}

testing::AssertionResult Block::holds(uint64_t seed) const
{
    return holds(seed, size_);
}

Counters::Counters()
{
    for (const char *name : ucs_counter_names) {
        start_[name] = ucs_counter_read(name);
    }
}

uint64_t Counters::operator[](const std::string &name) const
{
    return ucs_counter_read(name.c_str()) - start_.at(name);
}

ucs_status_ptr_t send(Rank &rank, const Block &block, ucp_tag_t tag,
                      const ucp_request_param_t &param)
{
    return ucp_tag_send_nbx(rank.ep(), block.data(), block.size(), tag, &param);
}

ucs_status_ptr_t receive(Rank &rank, const Block &block, ucp_tag_t tag,
                         const ucp_request_param_t &param)
{
    return ucp_tag_recv_nbx(rank.worker, block.data(), block.size(), tag, ALL_BITS, &param);
}

void exchange(Rank &rank, Block &out, Block &in, uint64_t seed, Where where)
{
    testing::ScopedTrace trace(where.file, where.line, "exchange");
    std::vector<void *> requests = {receive(rank, in.clear()),
                                    send(rank, out.fill(seed + rank.id))};
    rank.wait_all(requests, where);
    EXPECT_TRUE(in.holds(seed + rank.previous, out.size()));
}

void pass(Rank &rank, Block &block, uint64_t seed, Where where)
{
    testing::ScopedTrace trace(where.file, where.line, "pass");
    if (rank.id == 0) {
        EXPECT_OK(rank.wait(send(rank, block.fill(seed)), where));
    } else if (rank.id == 1) {
        EXPECT_OK(rank.wait(receive(rank, block.clear()), where));
        EXPECT_TRUE(block.holds(seed));
    }
    rank.barrier(where);
}

size_t occurrences(const std::string &text, const std::string &part)
{
    size_t count = 0;
    for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) {
        count++;
    }
    return count;
}

/* Those that stand for device memory on a double. */
size_t open_descriptors()
{
    size_t count = 0;
    for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd")) {
        std::error_code ignored;
        count += occurrences(std::filesystem::read_symlink(entry, ignored), "gpu-double-");
    }
    return count;
}

void PrintTo(const Setup &setup, std::ostream *stream)
{
    *stream << setup.vendor << "_" << setup.transport.name;
}

std::string setup_name(const testing::TestParamInfo<Setup> &info)
{
    return info.param.vendor + "_" + info.param.transport.name;
}

std::vector<std::string> vendors()
{
    if (on_hardware()) {
        return {getenv("LANEWAY_GPU_HARDWARE")};
    }
    return {"cuda", "rocm", "ze"};
}

std::vector<Setup> setups(const std::vector<std::string> &transport_names,
                          const std::string &vendor)
{
    std::vector<Setup> list;
    for (const std::string &each : vendors()) {
        for (Transport transport : transports()) {
            /* A network that LANEWAY_TEST_TRANSPORTS adds, such as rc, runs what TCP does. */
            bool is_added =
                transport.lane != "self" && transport.lane != "shm" && transport.lane != "tcp";
            std::string role = is_added ? "tcp4" : transport.name;
            if ((vendor.empty() || vendor.find(each) != std::string::npos) &&
                std::count(transport_names.begin(), transport_names.end(), role) > 0) {
                transport.settings["UCX_TLS"] += ",cuda,rocm,ze";
                list.push_back({each, transport});
            }
        }
    }
    return list;
}

GpuTest::GpuTest() : variant(GetParam().vendor)
{
    job.transport = GetParam().transport;
    job.start = Start::process;
    if (!on_hardware()) {
        job.settings["UCX_MEMORY_DOMAINS"] = variant;
    }
}

bool GpuTest::over(const std::string &lane) const
{
    return job.transport.lane == lane;
}

void GpuTest::run(const GpuBody &body, Where where)
{
    if (over("self")) {
        job.ranks = 1;
    }
    auto whole = [&](Rank &rank) {
        if (before_loading) {
            before_loading(rank);
        }
        Gpu gpu(variant);
        rank.open();
        rank.connect();
        if (starts_gpu) {
            gpu.start();
        }
        body(rank, gpu);
        rank.barrier();
        EXPECT_EQ(rank.take_output(), "");
        rank.close_endpoints();
        rank.barrier();
        rank.close();
        gpu.stop();
        if (gpu.is_double()) {
            EXPECT_EQ(gpu.count("live"), 0) << "the double lists the leaks as it exits";
            EXPECT_EQ(open_descriptors(), 0U);
        }
    };
    harness::run(job, whole, where);
}

} // namespace gpu_test
