package lab

import (
	"slices"
	"time"

	"github.com/dlock/dlock"
)

// An Event is one thing that a worker did, or that the lab did.
type Event struct {
	// Micros counts from the fault, once the trial is over.
	Micros   int64            `json:"us"`
	Who      string           `json:"who,omitempty"`
	What     action           `json:"what"`
	Token    int64            `json:"token,omitempty"`
	Declares dlock.Guarantees `json:"declares,omitempty"`
	Note     string           `json:"note,omitempty"`
}

type action string

const (
	ready    action = "ready"
	asked    action = "asked"
	granted  action = "granted"
	read     action = "read"
	renewed  action = "renewed"
	checked  action = "checked"  // Lease.Err was nil, so the worker will write
	wrote    action = "wrote"    // the note lists the defences that refused
	declined action = "declined" // the lease was lost, or the money gone
	believed action = "believed" // the last instant at which Lease.Err was nil
	told     action = "told"     // Lease.Err reported the loss
	done     action = "done"

	injected action = "fault"
	killed   action = "killed"
	frozen   action = "frozen"
	thawed   action = "thawed"
	ended    action = "ended"
)

func (e Event) at() time.Duration { return time.Duration(e.Micros) * time.Microsecond }

// A history is the events of one trial.
type history []Event

// find returns the latest event in which who did one of the given things.
func (h history) find(who string, what ...action) (latest Event, ok bool) {
	for _, e := range h {
		if e.Who == who && slices.Contains(what, e.What) && (!ok || e.Micros > latest.Micros) {
			latest, ok = e, true
		}
	}
	return latest, ok
}

func (h history) has(who string, what ...action) bool {
	_, ok := h.find(who, what...)
	return ok
}

type span struct{ from, to time.Duration }

func (s span) length() time.Duration { return max(s.to-s.from, 0) }

// belief runs from the grant to the last instant at which the lease said "held",
// or to the write that such an answer let through, however late. It is empty for
// a worker that got no grant.
func (h history) belief(who string) span {
	from, _ := h.find(who, granted)
	to, _ := h.find(who, granted, renewed, checked, wrote, believed, killed)
	return span{from.at(), to.at()}
}

// overlap is when both workers believed that they held the lock.
func (h history) overlap() span {
	a, b := h.belief("A"), h.belief("B")
	return span{max(a.from, b.from), min(a.to, b.to)}
}

// endless means that the lab ended an overlap, for neither worker was told.
func (h history) endless() bool {
	return h.overlap().length() > 0 && !h.has("A", told) && !h.has("B", told)
}

// stuck means that a worker never got the lock.
func (h history) stuck() bool { return !h.has("A", granted) || !h.has("B", granted) }

// outage is how long nobody could get the lock: from the fault to the next grant
// or, if A kept its lease through the fault, from its Unlock to B's grant.
func (h history) outage() time.Duration {
	a, b := h.belief("A"), h.belief("B")
	switch {
	case a.from > 0:
		return min(a.from, b.from)
	case h.has("A", told, killed):
		return b.from
	}
	return span{a.to, b.from}.length()
}

// tokensRose means that the later grant had the higher token.
func (h history) tokensRose() bool {
	a, _ := h.find("A", granted)
	b, _ := h.find("B", granted)
	return h.stuck() || a.Token != b.Token && (a.Micros < b.Micros) == (a.Token < b.Token)
}
