package workload

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dlock/dlock"
)

// Never is the time of something that has not happened.
const Never = time.Duration(math.MaxInt64 / 2)

// A Call is one attempt to take a lock, and the hold that came of it. Its times
// count from the start of its [History].
type Call struct {
	Worker string
	Client *dlock.Client
	Grace  time.Duration // of the client
	Verb   string        // how it reads in a timeline
	Names  []string      // sorted
	Mode   dlock.Mode
	Cohort bool

	// GivesUp is when the caller means to stop waiting.
	Asked, GivesUp, Returned time.Duration
	Err                      error
	// Tokens has one for each name, or none if the lock was not granted.
	Tokens []int64

	// Downgraded and Unlocked are when those methods were called.
	Downgraded, Unlocked time.Duration
	// ValidUntil is what the lease said just before Unlock.
	ValidUntil time.Duration
	// Told is when the lease's context ended with Loss.
	Told time.Duration
	Loss error
	// Limited says that the hold has a MaxHold.
	Limited bool
}

// Granted reports whether the call has returned a lease.
func (c *Call) Granted() bool { return c.Tokens != nil }

// ModeAt returns the mode of the call or its hold at a given time.
func (c *Call) ModeAt(t time.Duration) dlock.Mode {
	if t >= c.Downgraded {
		return dlock.Read
	}
	return c.Mode
}

// Stopped returns when a holder that obeys its context has surely stopped work.
func (c *Call) Stopped() time.Duration { return min(c.Unlocked, c.Told+c.Grace) }

func (c *Call) String() string { return fmt.Sprintf("%s's %s", c.Worker, c.what()) }

func (c *Call) what() string { return c.Verb + " " + strings.Join(c.Names, "+") }

// Conflict reports whether holds of two modes exclude each other, however few.
func Conflict(a, b dlock.Mode) bool { return a != b || a == dlock.Write }

// A Break is a call of Client.Break.
type Break struct {
	Name            string
	Asked, Returned time.Duration
	Err             error
}

// A History records what the workers do, on one monotonic clock. It is safe for
// concurrent use.
type History struct {
	epoch time.Time

	mu        sync.Mutex // guards what follows, and the fields of each call and access
	calls     []*Call
	accesses  []*Access
	sightings []Sighting
	breaks    []Break
	notes     []line
}

// A line of a timeline is about its names, or about all if it has none.
type line struct {
	at    time.Duration
	names []string
	text  string
}

// NewHistory returns an empty history that starts now.
func NewHistory() *History { return &History{epoch: time.Now()} }

// Now returns the time on the history's clock.
func (h *History) Now() time.Duration { return time.Since(h.epoch) }

// View shows fn the calls, in the order in which they were made, and the breaks.
// Nothing is recorded until fn returns.
func (h *History) View(fn func([]*Call, []Break)) { h.update(func() { fn(h.calls, h.breaks) }) }

// Accesses returns the Puts and Gets, in the order in which they were made. It is
// for when the workers have ended.
func (h *History) Accesses() (accesses []*Access) {
	h.update(func() { accesses = h.accesses })
	return accesses
}

// Sightings returns what the observers have seen so far, in order.
func (h *History) Sightings() (sightings []Sighting) {
	h.update(func() { sightings = h.sightings })
	return sightings
}

func (h *History) update(fn func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	fn()
}

// Note adds a line, such as a fault, to the timeline of every name.
func (h *History) Note(format string, args ...any) { h.NoteOn(nil, format, args...) }

// NoteOn adds a line to the timeline of the given names.
func (h *History) NoteOn(names []string, format string, args ...any) {
	h.update(func() { h.notes = append(h.notes, line{h.Now(), names, fmt.Sprintf(format, args...)}) })
}

// Timeline returns what happened up to a time, in order: to one name, or to all
// if name is empty.
func (h *History) Timeline(name string, until time.Duration) []string {
	var lines []line
	h.update(func() {
		lines = slices.Clone(h.notes)
		for _, c := range h.calls {
			lines = append(lines, c.lines()...)
		}
		for _, a := range h.accesses {
			lines = append(lines, a.lines()...)
		}
		for _, s := range h.sightings {
			lines = append(lines, line{s.At, []string{s.Name}, s.String()})
		}
	})
	lines = slices.DeleteFunc(lines, func(l line) bool {
		return l.at > until || l.at == Never || name != "" && l.names != nil && !slices.Contains(l.names, name)
	})
	slices.SortStableFunc(lines, func(a, b line) int { return cmp.Compare(a.at, b.at) })
	texts := make([]string, len(lines))
	for i, l := range lines {
		texts[i] = fmt.Sprintf("%9s  %s", Seconds(l.at), l.text)
	}
	return texts
}

func (c *Call) lines() []line {
	outcome := fmt.Sprintf("is granted %s, token %s", c.what(), strings.Trim(fmt.Sprint(c.Tokens), "[]"))
	if !c.Granted() {
		outcome = fmt.Sprintf("gives up %s: %.90v", c.what(), c.Err)
	}
	says := func(at time.Duration, text string) line { return line{at, c.Names, c.Worker + " " + text} }
	return []line{
		says(c.Asked, "asks: "+c.what()),
		says(c.Returned, outcome),
		says(c.Downgraded, "downgrades"),
		says(c.Told, fmt.Sprintf("is told: %v", c.Loss)),
		says(c.Unlocked, "unlocks"),
	}
}

// Seconds writes a time as timelines do.
func Seconds(d time.Duration) string { return fmt.Sprintf("%.3fs", d.Seconds()) }
