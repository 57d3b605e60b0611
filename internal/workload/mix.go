package workload

import (
	"math/rand/v2"
	"strconv"
	"time"
)

// Contended are the names that workers compete for, sorted.
var Contended = []string{"left", "right"}

// Permits is the size of every semaphore.
const Permits = 2

// An Action is what a worker does in one turn.
type Action string

// The actions. Those that a backend does not support do nothing.
const (
	Write     Action = "Lock"
	Read      Action = "RLock"
	Semaphore Action = "Semaphore"
	Multi     Action = "Multi"
	Cohort    Action = "Cohort"
	Downgrade Action = "Downgrade" // a write hold, halfway through
	Reenter   Action = "Reenter"   // a write hold, which the inner lease outlives
	Limit     Action = "MaxHold"
	PassBy    Action = "PassBy" // uses a name once, so that a leak by name shows
	BreakName Action = "Break"
	Close     Action = "Close" // and open another client
)

// Locking has the actions that disturb no other worker's hold, and Everything has
// all. An action is listed more often to make it more likely.
var (
	Locking    = []Action{Write, Write, Write, Read, Read, Read, Read, Semaphore, Semaphore, Multi, Cohort, Cohort, Downgrade, Reenter, PassBy}
	Everything = append(append([]Action{Limit, BreakName, Close}, Locking...), Locking...)
)

// A Mix says what workers choose from.
type Mix struct {
	Actions []Action
	// Names are some of Contended. A Multi takes all of Contended.
	Names []string
	// Stay and Pause are the longest hold, and the longest rest before a turn.
	Stay, Pause time.Duration
	// Impatient is the share of calls that try, or wait only up to Brief, so that
	// giving up races with the grant. The others wait for Wait.
	Impatient   float64
	Brief, Wait time.Duration
	// Keep is the longest that a record is put for. If it is zero, the workers put
	// none and label no call.
	Keep time.Duration
}

// A turn has all its choices made beforehand, so that a worker's choices do not
// depend on what happens to it.
type turn struct {
	action            Action
	name              string
	pause, wait, stay time.Duration
	try               bool
	maxWait           bool  // MaxWait ends the wait, not the context
	stubborn          bool  // the holder ignores its context
	early, late       []put // at the start of a write hold, and at its end
}

func (m Mix) draw(rng *rand.Rand) turn {
	t := turn{
		action: m.Actions[rng.IntN(len(m.Actions))], name: m.Names[rng.IntN(len(m.Names))],
		pause: upTo(rng, m.Pause), wait: m.Wait, stay: upTo(rng, m.Stay), stubborn: rng.IntN(2) == 0,
	}
	if rng.Float64() < m.Impatient {
		way := rng.IntN(3)
		t.wait, t.try, t.maxWait = upTo(rng, m.Brief), way == 0, way == 1
	}
	if t.action == PassBy {
		t.name = "once-" + strconv.FormatUint(rng.Uint64(), 36)
	} else if m.Keep > 0 && t.action != Read && t.action != Semaphore {
		if t.early = m.drawPuts(rng); t.action != Downgrade {
			t.late = m.drawPuts(rng)
		}
	}
	return t
}

// drawPuts gives most of them the whole Keep, so that an expiry seldom excuses a lost record.
func (m Mix) drawPuts(rng *rand.Rand) []put {
	puts := make([]put, max(0, rng.IntN(5)-2))
	for i := range puts {
		keeps, waits := []time.Duration{0, upTo(rng, m.Keep), m.Keep, m.Keep, m.Keep}, []time.Duration{upTo(rng, m.Brief), Never}
		puts[i] = put{keep: keeps[rng.IntN(len(keeps))], wait: waits[rng.IntN(len(waits))]}
	}
	return puts
}

func upTo(rng *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(1 + rng.Int64N(int64(d)))
}
