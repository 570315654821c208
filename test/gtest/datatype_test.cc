/* Contiguous, IOV and generic datatypes, in every pairing and with every kind of message. */
#include "harness/harness.h"

#include <algorithm>
#include <deque>

using namespace harness;

namespace
{

class Datatype : public TransportTest
{
};
INSTANTIATE_OVER(Datatype, transports_and_thresholds());

enum class Kind {
    bytes,
    one_element,
    iov,
    generic,
    short_packs
};

const Kind SEND_KINDS[] = {Kind::bytes, Kind::one_element, Kind::iov, Kind::generic,
                           Kind::short_packs};
const Kind RECEIVE_KINDS[] = {Kind::bytes, Kind::iov, Kind::generic};

/* A number of bytes, described to UCP in one of the ways. It must not move while in use. */
class Data
{
  public:
    Data(Kind kind, size_t size) : kind_(kind), size_(size)
    {
        if (kind == Kind::iov) {
            split();
            type = ucp_dt_make_iov();
            buffer = iov_.data();
            count = iov_.size();
            return;
        }
        pieces_.emplace_back(size);
        buffer = pieces_[0].data();
        count = size;
        if (kind == Kind::one_element && size > 0) {
            type = ucp_dt_make_contig(size);
            count = 1;
        } else if (kind == Kind::generic || kind == Kind::short_packs) {
            make_generic();
        }
    }

    Data(const Data &) = delete;

    ~Data()
    {
        if (is_generic()) {
            EXPECT_EQ(finishes, starts);
            ucp_dt_destroy(type);
        }
    }

    Data &fill(uint64_t seed)
    {
        size_t offset = 0;
        for (Buffer &piece : pieces_) {
            fill_pattern(piece.data(), piece.size(), seed, offset);
            offset += piece.size();
        }
        return *this;
    }

    void expect(uint64_t seed, size_t length) const
    {
        size_t offset = 0;
        for (const Buffer &piece : pieces_) {
            size_t part = std::min(piece.size(), length - offset);
            EXPECT_TRUE(has_pattern(piece.data(), part, seed, offset)) << "at " << offset;
            EXPECT_TRUE(piece.guards_intact());
            offset += part;
        }
        expect_finished();
    }

    void expect_finished() const
    {
        EXPECT_EQ(starts, is_generic() ? 1 : 0);
        EXPECT_EQ(finishes, starts);
    }

    ucp_request_param_t typed() const
    {
        return with_datatype(type);
    }

    void *send(Rank &rank, ucp_tag_t tag)
    {
        ucp_request_param_t param = typed();
        return started(ucp_tag_send_nbx(rank.ep(), buffer, count, tag, &param));
    }

    void *receive(Rank &rank, ucp_tag_t tag)
    {
        ucp_request_param_t param = typed();
        return started(ucp_tag_recv_nbx(rank.worker, buffer, count, tag, ALL_BITS, &param));
    }

    ucp_datatype_t type = ucp_dt_make_contig(1);
    void *buffer = nullptr;
    size_t count = 0;
    int starts = 0;
    int finishes = 0;
    ucs_status_t unpack_status = UCS_OK;

  private:
    bool is_generic() const
    {
        return (type & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC;
    }

    void *started(void *result) const
    {
        EXPECT_EQ(starts, is_generic() ? 1 : 0) << "start belongs to the call that posts";
        return result;
    }

    /* Pieces of very different lengths, with empty ones first, between and last. */
    void split()
    {
        const size_t lengths[] = {1, 0, 7, 64, 0, 0, 1000, 3, 9001, 70001};
        iov_.push_back({nullptr, 0});
        for (size_t left = size_, i = 0; left > 0; i++) {
            size_t length = std::min(left, lengths[i % std::size(lengths)]);
            iov_.push_back({pieces_.emplace_back(length).data(), length});
            left -= length;
        }
        iov_.push_back({nullptr, 0});
    }

    static void *start(void *context, const void *buffer, size_t count)
    {
        auto *self = static_cast<Data *>(context);
        EXPECT_EQ(buffer, self->buffer);
        EXPECT_EQ(count, self->count);
        self->starts++;
        self->position_ = 0;
        return self;
    }

    static size_t pack(void *state, size_t offset, void *destination, size_t room)
    {
        auto *self = static_cast<Data *>(state);
        EXPECT_LT(self->finishes, self->starts);
        EXPECT_LE(offset, self->position_);
        size_t length = std::min(room, self->size_ - offset);
        if (self->kind_ == Kind::short_packs && length > 24) {
            /* Like an MPI, which packs whole elements only. */
            length = std::min<size_t>(length, 5000) / 24 * 24;
        }
        if (length > 0) {
            memcpy(destination, self->pieces_[0].data() + offset, length);
        }
        self->position_ = offset + length;
        return length;
    }

    static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t length)
    {
        auto *self = static_cast<Data *>(state);
        EXPECT_LT(self->finishes, self->starts);
        EXPECT_EQ(offset, self->position_) << "fragments must be unpacked in order";
        self->position_ = offset + length;
        if (offset + length > self->size_) {
            ADD_FAILURE() << "unpacking past the end";
        } else if (length > 0) {
            memcpy(self->pieces_[0].data() + offset, source, length);
        }
        return self->unpack_status;
    }

    void make_generic()
    {
        ucp_generic_dt_ops_t ops = {
            start,
            [](void *context, void *buffer, size_t count) { return start(context, buffer, count); },
            [](void *state) { return static_cast<Data *>(state)->size_; },
            pack,
            unpack,
            [](void *state) { static_cast<Data *>(state)->finishes++; },
        };
        ASSERT_OK(ucp_dt_create_generic(&ops, this, &type));
        /* MPICH's table is on its stack. */
        explicit_bzero(&ops, sizeof(ops));
    }

    Kind kind_;
    size_t size_;
    size_t position_ = 0;
    std::vector<Buffer> pieces_;
    std::vector<ucp_dt_iov_t> iov_;
};

const size_t SIZES[] = {0, 1, 100, 8 * KiB - 9, 33 * KiB, 260 * KiB + 1};

/* A message for each size and each pair of kinds. Message i holds pattern i. */
struct Pairings {
    Pairings(size_t extra_size, size_t extra_room)
    {
        for (size_t size : SIZES) {
            for (Kind send_kind : SEND_KINDS) {
                for (Kind receive_kind : RECEIVE_KINDS) {
                    out.emplace_back(send_kind, size + extra_size).fill(sizes.size());
                    in.emplace_back(receive_kind, size + extra_size + extra_room);
                    sizes.push_back(size + extra_size);
                }
            }
        }
    }

    void expect_all(Rank &rank)
    {
        rank.wait_all(requests);
        for (size_t i = 0; i < sizes.size(); i++) {
            SCOPED_TRACE("message " + std::to_string(i));
            in[i].expect(i, sizes[i]);
            out[i].expect_finished();
        }
    }

    std::deque<Data> out, in;
    std::vector<size_t> sizes;
    std::vector<void *> requests;
};

TEST_P(Datatype, TagsInEveryPairing)
{
    run([](Rank &rank) {
        for (bool posted_first : {true, false}) {
            Pairings all(0, posted_first ? 0 : 11);
            auto &[out, in, sizes, requests] = all;
            for (size_t i = 0; i < sizes.size(); i++) {
                requests.push_back(posted_first ? in[i].receive(rank, i) : out[i].send(rank, i));
            }
            if (!posted_first) {
                rank.probe(sizes.size() - 1);
            }
            rank.barrier();
            for (size_t i = 0; i < sizes.size(); i++) {
                requests.push_back(posted_first ? out[i].send(rank, i) : in[i].receive(rank, i));
            }
            all.expect_all(rank);
        }
    });
}

TEST_P(Datatype, ActiveMessagesInEveryPairing)
{
    run([](Rank &rank) {
        std::vector<void *> descriptors;
        auto keep = [](void *list, const void *, size_t, void *data, size_t,
                       const ucp_am_recv_param_t *) {
            static_cast<std::vector<void *> *>(list)->push_back(data);
            return UCS_INPROGRESS;
        };
        set_am_handler(rank.worker, 0, keep, &descriptors,
                       UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
        rank.barrier();

        Pairings all(0, 0);
        auto &[out, in, sizes, requests] = all;
        for (Data &data : out) {
            ucp_request_param_t param = data.typed();
            requests.push_back(
                ucp_am_send_nbx(rank.ep(), 0, "head", 4, data.buffer, data.count, &param));
        }
        rank.progress_until([&] { return descriptors.size() == all.sizes.size(); });
        for (size_t i = 0; i < sizes.size(); i++) {
            ucp_request_param_t param = in[i].typed();
            requests.push_back(ucp_am_recv_data_nbx(rank.worker, descriptors[i], in[i].buffer,
                                                    in[i].count, &param));
        }
        all.expect_all(rank);
    });
}

TEST_P(Datatype, StreamsInEveryPairing)
{
    run([](Rank &rank) {
        Pairings all(1, 0);
        auto &[out, in, sizes, requests] = all;
        for (Data &data : out) {
            ucp_request_param_t param = data.typed();
            requests.push_back(ucp_stream_send_nbx(rank.ep(), data.buffer, data.count, &param));
        }
        for (Data &data : in) {
            ucp_request_param_t param = with_flags(UCP_STREAM_RECV_FLAG_WAITALL, data.typed());
            size_t length = 0;
            requests.push_back(
                ucp_stream_recv_nbx(rank.ep(), data.buffer, data.count, &length, &param));
        }
        all.expect_all(rank);
    });
}

TEST_P(Datatype, FinishRunsOnceWhateverTheOutcome)
{
    run([](Rank &rank) {
        Data cancelled(Kind::generic, 100);
        void *request = cancelled.receive(rank, 999);
        ucp_request_cancel(rank.worker, request);
        EXPECT_STATUS(rank.wait(request), UCS_ERR_CANCELED);
        cancelled.expect_finished();

        for (size_t size : {size_t{100}, 33 * KiB, 260 * KiB}) {
            SCOPED_TRACE("size " + std::to_string(size));
            std::deque<Data> out;
            std::vector<void *> sends;
            for (ucp_tag_t tag = 0; tag < 4; tag++) {
                sends.push_back(out.emplace_back(Kind::generic, size).fill(tag).send(rank, tag));
            }
            Data small(Kind::generic, size - 1), small_iov(Kind::iov, size - 1);
            Data refusing(Kind::generic, size), last(Kind::generic, size);
            refusing.unpack_status = UCS_ERR_MESSAGE_TRUNCATED;
            EXPECT_STATUS(rank.wait(small.receive(rank, 0)), UCS_ERR_MESSAGE_TRUNCATED);
            EXPECT_STATUS(rank.wait(small_iov.receive(rank, 1)), UCS_ERR_MESSAGE_TRUNCATED);
            EXPECT_STATUS(rank.wait(refusing.receive(rank, 2)), UCS_ERR_MESSAGE_TRUNCATED);
            EXPECT_OK(rank.wait(last.receive(rank, 3)));
            rank.wait_all(sends);
            small.expect(0, 0);
            small_iov.expect(1, 0);
            refusing.expect(2, 0);
            last.expect(3, size);
            for (const Data &data : out) {
                data.expect_finished();
            }
        }
    });
}

TEST_P(Datatype, IovWithMoreEntriesThanOneSystemCallTakes)
{
    run([](Rank &rank) {
        const size_t entries = 3000;
        const size_t length = 101;
        Buffer out = Buffer::patterned(entries * length, 1), in(out.size());
        std::vector<ucp_dt_iov_t> from, to;
        for (size_t i = entries; i-- > 0;) {
            from.push_back({out.data() + i * length, length});
            to.push_back({in.data() + i * length, length});
        }
        ucp_request_param_t param = with_datatype(ucp_dt_make_iov());
        std::vector<void *> requests = {
            ucp_tag_recv_nbx(rank.worker, nullptr, 0, 1, ALL_BITS, &param),
            ucp_tag_recv_nbx(rank.worker, to.data(), entries, 1, ALL_BITS, &param),
            ucp_tag_send_nbx(rank.ep(), nullptr, 0, 1, &param),
            ucp_tag_send_nbx(rank.ep(), from.data(), entries, 1, &param)};
        rank.wait_all(requests);
        EXPECT_TRUE(in.holds(1));
    });
}

TEST(DatatypeQuery, GivesThePackedSize)
{
    run_alone({}, [](Rank &) {
        for (Kind kind : SEND_KINDS) {
            Data data(kind, 12345);
            ucp_datatype_attr_t attr = {};
            attr.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                              UCP_DATATYPE_ATTR_FIELD_COUNT;
            attr.buffer = data.buffer;
            attr.count = data.count;
            EXPECT_OK(ucp_dt_query(data.type, &attr));
            EXPECT_EQ(attr.packed_size, 12345U);
        }
        /* Open MPI destroys contiguous types too. Without a count, the count is one. */
        ucp_dt_destroy(ucp_dt_make_contig(24));
        ucp_dt_destroy(ucp_dt_make_iov());
        ucp_datatype_attr_t attr = {UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, 0, nullptr, 99};
        EXPECT_OK(ucp_dt_query(ucp_dt_make_contig(24), &attr));
        EXPECT_EQ(attr.packed_size, 24U);
    });
}

} // namespace
