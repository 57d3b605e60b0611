package workload

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dlock/dlock"
)

// Kind says which promise a run has broken.
type Kind string

// The kinds that this package finds.
const (
	Exclusion  Kind = "exclusion"
	ToldFirst  Kind = "told first"
	TokenOrder Kind = "token order"
	Misbehaved Kind = "wrong result" // of one call, whatever the others did
	Stalled    Kind = "stall"
)

// A Violation is a broken promise.
type Violation struct {
	Kind   Kind
	Name   string // of the lock, if it is about one
	At     time.Duration
	Detail string
}

func (v *Violation) Error() string {
	return fmt.Sprintf("%s, at %s: %s", v.Kind, Seconds(v.At), v.Detail)
}

// timelineLength is how many lines before a violation are shown.
const timelineLength = 40

// LeadUp returns the last lines of the timeline before v.
func (h *History) LeadUp(v *Violation) string {
	lines := h.Timeline(v.Name, v.At)
	return strings.Join(lines[max(0, len(lines)-timelineLength):], "\n")
}

// A span is a hold of one name, up to the time that some rule protects it.
type span struct {
	*Call
	token      int64
	start, end time.Duration
}

// spans returns the holds of each name, in order of their start.
func spans(calls []*Call, end func(*Call) time.Duration) map[string][]span {
	byName := map[string][]span{}
	for _, c := range calls {
		for i, token := range c.Tokens {
			// A worker that is paused can see Lock return after the lease has run out.
			byName[c.Names[i]] = append(byName[c.Names[i]], span{c, token, min(c.Returned, end(c)), end(c)})
		}
	}
	for _, holds := range byName {
		slices.SortStableFunc(holds, func(a, b span) int {
			return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.end, b.end), cmp.Compare(a.token, b.token))
		})
	}
	return byName
}

func valid(c *Call) time.Duration { return min(c.Unlocked, c.ValidUntil) }

// CheckExclusion checks rule 1: a hold is alone, or among those that may share
// with it, from the return of Lock until Unlock or ValidUntil.
func CheckExclusion(calls []*Call) *Violation {
	return overlap(spans(calls, valid), Exclusion, "holds that conflict overlap")
}

// CheckToldFirst checks rule 5: no rival is granted until a grace period after a
// holder's context has ended. It needs a fake clock, on which a worker notices
// that with no delay.
func CheckToldFirst(calls []*Call) *Violation {
	return overlap(spans(calls, (*Call).Stopped), ToldFirst, "a holder did not get its grace period")
}

func overlap(byName map[string][]span, kind Kind, what string) *Violation {
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		var inside []span
		for _, next := range byName[name] {
			inside = slices.DeleteFunc(inside, func(s span) bool { return s.end <= next.start })
			for _, s := range inside {
				if Conflict(s.ModeAt(next.start), next.Mode) || next.Mode == dlock.Permit && len(inside) >= Permits {
					return &Violation{kind, name, next.start, fmt.Sprintf("%s: %v was granted beside %v, which lasted from %s to %s",
						what, next.Call, s.Call, Seconds(s.start), Seconds(s.end))}
				}
			}
			inside = append(inside, next)
		}
	}
	return nil
}

// Fences checks rule 7 over one history after another. Like a resource, it keeps
// only each name's highest tokens, so a long run needs no more memory than a
// short one.
type Fences map[string]fence

type fence struct {
	highest, written int64
	cohort           *dlock.Client // whose turns may share the written token
}

// Check checks the tokens of holds that have passed [CheckExclusion].
func (fences Fences) Check(calls []*Call) *Violation {
	byName := spans(calls, valid)
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		f := fences[name]
		for _, s := range byName[name] {
			least := f.written
			if s.Mode == dlock.Write {
				least = f.highest + 1
				if s.Cohort && s.Client == f.cohort {
					least = f.highest
				}
				f.written, f.cohort = s.token, nil
			}
			if s.token < least {
				return &Violation{TokenOrder, name, s.Returned, fmt.Sprintf("tokens are out of order: %v has %d, and needs at least %d", s.Call, s.token, least)}
			}
			if f.highest = max(f.highest, s.token); s.Cohort {
				f.cohort = s.Client
			}
		}
		if slices.Contains(Contended, name) { // no other name is used twice
			fences[name] = f
		}
	}
	return nil
}
