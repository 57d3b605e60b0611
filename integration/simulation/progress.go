package simulation

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/outage"
	"github.com/dlock/dlock/internal/workload"
)

// A monitor checks progress while the run goes on. At each look it asks of every
// waiting call whether anything since the last look excuses the wait. A call that
// goes without an excuse for promptTime has stalled.
type monitor struct {
	*network
	last, now time.Duration
	calls     []call                           // those that may matter now
	excused   map[*workload.Call]time.Duration // when each waiter last was
}

// A call is a copy of what the history has, which needs no lock.
type call struct {
	workload.Call
	original *workload.Call
	session  *session
}

func (c *call) waiting() bool { return c.Returned == workload.Never }

// ended is when the call failed or its hold was over.
func (c *call) ended() time.Duration {
	if c.Granted() {
		return max(c.Returned, c.Stopped())
	}
	return c.Returned
}

func (c *call) shares(other *call) bool {
	return slices.ContainsFunc(c.Names, func(name string) bool { return slices.Contains(other.Names, name) })
}

// callsLocked returns the calls that had not ended before a given time.
func (n *network) callsLocked(calls []call, since time.Duration) []call {
	n.history.View(func(all []*workload.Call, _ []workload.Break) {
		for _, c := range all {
			if copied := (call{*c, c, n.byClient[c.Client]}); copied.ended() >= since {
				calls = append(calls, copied)
			}
		}
	})
	return calls
}

// watch returns the first stall, or nil when ctx ends.
func (n *network) watch(ctx context.Context) *workload.Violation {
	m := &monitor{network: n, now: n.now(), excused: map[*workload.Call]time.Duration{}}
	for outage.Sleep(ctx, m.period()) {
		if v := m.look(); v != nil {
			return v
		}
	}
	return nil
}

func (m *monitor) period() time.Duration { return m.promptTime() / 10 }

func (m *monitor) look() *workload.Violation {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.last, m.now = m.now, m.network.now()
	m.calls = m.callsLocked(m.calls[:0], m.last-yieldTime(m.longestTTL()))
	for i := range m.calls {
		w := &m.calls[i]
		if !w.waiting() {
			continue
		}
		if _, seen := m.excused[w.original]; !seen || m.excusesLocked(w) {
			m.excused[w.original] = m.now
		}
		// An excuse may have lasted almost until the look after the last that saw it.
		bound := m.promptTime() * time.Duration(len(w.Names))
		if since := m.excused[w.original] + m.period(); m.now-since > bound {
			return &workload.Violation{Kind: workload.Stalled, Name: w.Names[0], At: m.now, Detail: fmt.Sprintf(
				"%v of %s is not granted, though since %s the lock has been free and a majority in reach; the bound is %v%s",
				w.original, workload.Seconds(w.Asked), workload.Seconds(since), short(bound), m.describeLocked(w.Names[0]))}
		}
	}
	return nil
}

func (m *monitor) excusesLocked(w *call) bool {
	if !m.reachesLocked(w.session, w.Names) {
		return true
	}
	holders, contested := 0, false
	for i := range m.calls {
		c := &m.calls[i]
		if c == w || !c.shares(w) {
			continue
		}
		if m.obstructsLocked(c) {
			return true
		}
		conflicts := workload.Conflict(c.ModeAt(m.last), w.Mode)
		switch {
		case c.ended() < m.last:
		case c.waiting() && len(c.Names) > 1:
			// A Multi may have the first name already. It answers for itself, and
			// those of its kind wait as long as it is excused.
			if len(w.Names) == 1 || m.excused[c.original] >= m.last && !m.reachesLocked(c.session, c.Names) {
				return true
			}
		case c.waiting():
			contested = contested || conflicts
		case !c.Granted():
			// One that was ahead has left, and may have been granted on the way.
			// Those that keep coming later are no excuse.
			if c.Asked < m.excused[w.original]+m.period() {
				return true
			}
		case conflicts || c.Returned >= m.last:
			return true
		default:
			holders++
		}
	}
	// Those that could share with the holders may have to wait behind one that cannot.
	return holders > 0 && contested || w.Mode == dlock.Permit && holders >= workload.Permits
}

// reachesLocked reports whether the session has sound links to a majority of
// nodes on which no fault has left a ticket of these names.
func (m *monitor) reachesLocked(s *session, names []string) bool {
	return count(s.links, func(l *link) bool {
		return m.soundLocked(l, m.last) && !slices.ContainsFunc(names, func(name string) bool {
			return slices.ContainsFunc(l.node.tickets(name), func(t ticket) bool { return m.strandedLocked(t, m.last) })
		})
	}) >= m.quorum()
}

// obstructsLocked reports whether faults allow a rival to keep nodes that it
// cannot make a grant of. It may while a majority is slow or blocked for it. Once
// it is severed from every majority, it has only yieldTime.
func (m *monitor) obstructsLocked(c *call) bool {
	s := c.session
	switch yield := yieldTime(s.ttl); {
	case s.closed != workload.Never || c.ended() < m.last-yield:
		return false
	case s.outvoted != workload.Never:
		return m.last < max(s.outvoted, c.Asked)+yield
	case c.waiting():
		return !m.reachesLocked(s, c.Names)
	default: // its clean-up follows its last request
		return !m.reachesLocked(s, nil)
	}
}
