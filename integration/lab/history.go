package lab

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// An event is one thing that a worker did, or that the lab did to it.
type event struct {
	At    time.Duration // from the fault, once the trial is over
	Who   string
	What  action
	Token int64
}

type action string

const (
	ready    action = "ready"
	asked    action = "asked"
	granted  action = "granted"
	replayed action = "replayed" // once.Do found a result, so there was nothing to hold
	read     action = "read"
	renewed  action = "renewed"
	checked  action = "checked" // the library said "held", so the worker will write
	wrote    action = "wrote"
	declined action = "declined" // the lock was lost, or the invoice paid
	refused  action = "refused"  // fence.Tx found its token stale
	believed action = "believed" // the last instant at which the library said "held"
	told     action = "told"     // it reported the loss
	released action = "released"
	gaveUp   action = "gave-up"

	killed action = "killed"
	frozen action = "frozen"
	thawed action = "thawed"
)

// A history is the events of one trial.
type history []event

// MarshalText writes "MILLISECONDS WHO WHAT [TOKEN]" for each event, with commas between.
func (h history) MarshalText() ([]byte, error) {
	var events []string
	for _, e := range h {
		events = append(events, strings.TrimSuffix(fmt.Sprint(e.At.Milliseconds(), " ", e.Who, " ", e.What, " ", e.Token), " 0"))
	}
	return []byte(strings.Join(events, ",")), nil
}

func (h *history) UnmarshalText(text []byte) error {
	for one := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' }) {
		var e event
		if _, err := fmt.Sscan(one+" 0", &e.At, &e.Who, &e.What, &e.Token); err != nil {
			return fmt.Errorf("event %q: %w", one, err)
		}
		e.At *= time.Millisecond
		*h = append(*h, e)
	}
	return nil
}

// find returns the latest event in which who did one of the given things.
func (h history) find(who string, what ...action) (latest event, ok bool) {
	for _, e := range h {
		if e.Who == who && slices.Contains(what, e.What) && (!ok || e.At > latest.At) {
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

// belief runs from the grant to the last instant at which the library said "held",
// or to the write that such an answer let through, however late. It is empty for
// a worker that got no grant.
func (h history) belief(who string) span {
	from, ok := h.find(who, granted)
	if !ok {
		return span{}
	}
	to, _ := h.find(who, granted, renewed, checked, wrote, believed)
	if end, ok := h.find(who, killed); ok && !h.has(who, believed) {
		to = end
	}
	return span{from.At, to.At}
}

// overlap is the longest time for which two workers believed that they held the lock.
func (h history) overlap() (longest span) {
	for _, pair := range [][2]string{{"A", "B"}, {"A", "C"}, {"B", "C"}} {
		a, b := h.belief(pair[0]), h.belief(pair[1])
		if both := (span{max(a.from, b.from), min(a.to, b.to)}); both.length() > longest.length() {
			longest = both
		}
	}
	return longest
}

func (h history) doubled() bool { return h.overlap().length() > 0 }

// endless means that the lab ended an overlap, for neither worker was told.
func (h history) endless() bool { return h.doubled() && !h.has("A", told) && !h.has("B", told) }

// stuck means that B never got the lock.
func (h history) stuck() bool { return !h.has("B", granted, replayed) }

// kept means that A had the lock to itself from before the fault until it let go.
func (h history) kept() bool {
	return h.has("A", believed) && h.belief("A").from < 0 && !h.has("A", told, killed) && !h.doubled()
}

// grants returns those of A and B in their order, if both have a token.
func (h history) grants() (first, second event, ok bool) {
	first, _ = h.find("A", granted)
	second, _ = h.find("B", granted)
	if second.At < first.At {
		first, second = second, first
	}
	return first, second, first.Token != 0 && second.Token != 0
}

// fell reports whether the later grant's token failed to rise, and how far it fell.
func (h history) fell() (by int64, ok bool) {
	first, second, ok := h.grants()
	return first.Token - second.Token, ok && second.Token <= first.Token
}

// wronged means that fencing refused the later holder.
func (h history) wronged() bool {
	_, second, ok := h.grants()
	return ok && h.has(second.Who, refused)
}

// longestGap returns the longest time after the fault, and before end, without a grant.
func longestGap(grants []time.Duration, end time.Duration) (longest span) {
	var last time.Duration
	for _, at := range append(slices.Sorted(slices.Values(grants)), end) {
		if gap := (span{last, min(at, end)}); gap.length() > longest.length() {
			longest = gap
		}
		last = max(last, at)
	}
	return longest
}
