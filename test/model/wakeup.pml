/*
 * Sleep, wake-up and demotion on one shared-memory link (src/uct/shm: doorbell.h, poll.c, send.c).
 *
 * A store waits in a buffer of its own variable, so stores may pass each other and loads may pass
 * stores. A lost wake-up is a state in which a side waits for ever: an invalid end state.
 *
 * The verifier reads two numbers from its environment: SCENE, and OMIT for a step to leave out.
 */
#define SLEEPING_READER 0
#define POLLING_READER 1
#define SLEEPING_WRITER 2

#define PUBLISH_FENCE 1 /* doorbell_is_needed */
#define ARM_FENCE 2     /* doorbell_arm */
#define UNMARK_FENCE 3  /* end_round */
#define REPORT_FENCE 4  /* report_position */
#define SWEEP 5         /* end_round */

#define MESSAGES 3

#define PUBLISHED 0 /* the sender stores this one */
#define CONSUMED 1  /* and this one, as the reader of the sleeper's full ring */
#define HOT 2       /* the sleeper stores the rest */
#define WANTS_ROOM 3
#define ARMED 4

byte scene, omit;
byte memory[5];
chan buffer[5] = [2] of { byte };
bit doorbell, woken;

active proctype drain_buffers()
{
end:
    do
    :: buffer[0] ? memory[0]
    :: buffer[1] ? memory[1]
    :: buffer[2] ? memory[2]
    :: buffer[3] ? memory[3]
    :: buffer[4] ? memory[4]
    od
}

#define PEER_DRAINED (len(buffer[PUBLISHED]) + len(buffer[CONSUMED]) == 0)
#define SLEEPER_DRAINED (len(buffer[HOT]) + len(buffer[WANTS_ROOM]) + len(buffer[ARMED]) == 0)

inline ring_doorbell()
{
    atomic { PEER_DRAINED -> doorbell = 1 }
    atomic {
        if
        :: memory[ARMED] -> memory[ARMED] = 0; woken = 1
        :: else
        fi
    }
}

inline arm_doorbell()
{
    buffer[ARMED] ! 1;
    omit == ARM_FENCE || SLEEPER_DRAINED
}

inline sleep_unless(has_work)
{
    if
    :: has_work -> buffer[ARMED] ! 0
    :: else -> atomic { woken -> woken = 0 }
    fi
}

proctype sender()
{
    byte sent;

    do
    :: sent < MESSAGES ->
        sent++;
        buffer[PUBLISHED] ! sent;
        scene == POLLING_READER || omit == PUBLISH_FENCE || PEER_DRAINED;
        if
        :: memory[HOT]
        :: else -> ring_doorbell()
        fi
    :: else -> break
    od
}

proctype receiver()
{
    byte received;
    bit is_hot, is_marked;

    do
    :: received == MESSAGES -> break
    :: is_hot && memory[PUBLISHED] > received -> /* drain */
        received = memory[PUBLISHED];
        if
        :: !is_marked -> buffer[HOT] ! 1; is_marked = 1
        :: else
        fi
    :: atomic { doorbell -> doorbell = 0 } /* visit; the ring turns hot if there is a place */
        received = memory[PUBLISHED];
        if
        :: !is_hot -> buffer[HOT] ! 1; is_hot = 1; is_marked = 1
        :: true
        fi
    :: scene == POLLING_READER && omit != SWEEP && memory[PUBLISHED] > received ->
        received = memory[PUBLISHED]
    :: is_marked -> /* a quiet ring is unmarked, polled a little longer, and cooled */
        buffer[HOT] ! 0;
        is_marked = 0;
        omit == UNMARK_FENCE || SLEEPER_DRAINED;
        if
        :: memory[PUBLISHED] > received
        :: else -> is_hot = 0
        fi
    :: scene == SLEEPING_READER && received < MESSAGES -> /* shm_arm, then wake_up */
        if
        :: is_hot -> buffer[HOT] ! 0
        :: else
        fi;
        arm_doorbell();
        sleep_unless(doorbell || (is_hot && memory[PUBLISHED] > received));
        if
        :: is_hot -> buffer[HOT] ! 1; is_marked = 1
        :: else
        fi
    od
}

proctype blocked_writer()
{
    buffer[WANTS_ROOM] ! 1;
    arm_doorbell();
    sleep_unless(doorbell || memory[CONSUMED])
}

proctype reporting_reader()
{
    buffer[CONSUMED] ! 1;
    omit == REPORT_FENCE || PEER_DRAINED;
    if
    :: memory[WANTS_ROOM] -> ring_doorbell()
    :: else
    fi
}

init {
    c_code {
        now.scene = atoi(getenv("SCENE"));
        now.omit = atoi(getenv("OMIT"));
    };
    if
    :: scene == SLEEPING_WRITER -> run blocked_writer(); run reporting_reader()
    :: else -> run sender(); run receiver()
    fi
}
