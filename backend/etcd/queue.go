package etcd

import (
	"cmp"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/dlock/dlock/backend"
)

// A queue is the tickets of one name, as they were at one revision.
type queue struct {
	dir     string
	rev     int64
	entries []*entry         // by rev; copies of a queue share them
	holders []backend.Ticket // the leading entries that hold
}

// An entry is as much of a key as the rule needs. Each client that waits for a name
// keeps one for every ticket of it.
type entry struct {
	id      string
	rev     int64 // the create revision
	mode    backend.Mode
	permits int
	foreign bool
}

func (e *entry) ticket() backend.Ticket {
	return backend.Ticket{ID: e.id, Mode: e.mode, Permits: e.permits}
}

// A listing is a queue as one read found it. It is shared, and never changed.
type listing struct {
	queue
	values  map[*entry][]byte
	partial bool     // the read's limit left some keys out
	revoked []string // the IDs that have a mark
}

func newListing(dir string, rev int64, reply *pb.RangeResponse) *listing {
	l := &listing{queue: queue{dir: dir, rev: rev}, values: make(map[*entry][]byte, len(reply.Kvs)), partial: reply.More}
	for _, kv := range reply.Kvs {
		if id, ok := idIn(dir, kv.Key); ok {
			e := newEntry(id, kv)
			l.entries, l.values[e] = append(l.entries, e), kv.Value
		} else if id, ok := strings.CutSuffix(id, mark); ok {
			l.revoked = append(l.revoked, id)
		}
	}
	slices.SortStableFunc(l.entries, func(a, b *entry) int { return cmp.Compare(a.rev, b.rev) })
	l.admit()
	return l
}

func newEntry(id string, kv *mvccpb.KeyValue) *entry {
	e := backend.Decode("", kv.Value)
	return &entry{id, kv.CreateRevision, e.Mode, e.Permits, e.Foreign}
}

// apply makes the change that ev describes, and returns the ID that it concerns.
// Call admit once a whole revision is applied.
func (q *queue) apply(ev *mvccpb.Event) string {
	id, ok := idIn(q.dir, ev.Kv.Key)
	q.rev = ev.Kv.ModRevision
	if !ok {
		return id
	}
	if ev.Kv.Version == 1 {
		q.entries = append(q.entries, newEntry(id, ev.Kv))
		return id
	}
	switch i := slices.IndexFunc(q.entries, func(e *entry) bool { return e.id == id }); {
	case i < 0:
	case ev.Type == mvccpb.PUT:
		q.entries[i] = newEntry(id, ev.Kv)
		q.holders = q.holders[:min(i, len(q.holders))]
	default:
		q.entries = without(q.entries, i)
		if i < len(q.holders) {
			q.holders = without(q.holders, i)
		}
	}
	return id
}

// without removes an element. Removing the first moves nothing.
func without[E any](s []E, i int) []E {
	copy(s[1:], s[:i])
	clear(s[:1])
	return s[1:]
}

// admit extends the holders as far as the rule allows, and returns the new ones.
func (q *queue) admit() []backend.Ticket {
	before := len(q.holders)
	for _, e := range q.entries[before:] {
		if !q.fits(e.ticket()) {
			break
		}
		q.holders = append(q.holders, e.ticket())
	}
	return q.holders[before:]
}

// fits reports whether t can hold beside the holders.
func (q *queue) fits(t backend.Ticket) bool {
	ahead := q.holders
	if t.Mode == backend.Read { // holders are all alike, so one stands for the rest
		ahead = ahead[:min(1, len(ahead))]
	}
	blockers, err := t.Blockers(ahead)
	return err == nil && len(blockers) == 0
}

// welcomes reports whether t would hold at once if it joined the queue.
func (q *queue) welcomes(t backend.Ticket) bool {
	return len(q.holders) == len(q.entries) && q.fits(t)
}

// agrees fails if t is for a semaphore that is in use with another size.
func (q *queue) agrees(t backend.Ticket) error {
	if t.Mode != backend.Permit {
		return nil
	}
	i := slices.IndexFunc(q.entries, func(e *entry) bool { return e.mode == backend.Permit })
	if i < 0 {
		return nil
	}
	_, err := t.Blockers([]backend.Ticket{q.entries[i].ticket()})
	return err
}

func (q *queue) find(rev int64) (place int, found bool) {
	return slices.BinarySearchFunc(q.entries, rev, func(e *entry, rev int64) int { return cmp.Compare(e.rev, rev) })
}

// status is where the ticket created at rev stands.
func (q *queue) status(id string, rev int64) backend.Status {
	i, found := q.find(rev)
	switch {
	case !found || q.entries[i].id != id || q.entries[i].foreign:
		return backend.Gone
	case i < len(q.holders):
		return backend.Held
	}
	return backend.Waiting
}

// judge is status, but fails for a waiter that disagrees on a semaphore's size.
func (q *queue) judge(t backend.Ticket, rev int64) (backend.Status, error) {
	status := q.status(t.ID, rev)
	if status == backend.Waiting {
		if err := q.agrees(t); err != nil {
			return backend.Unknown, err
		}
	}
	return status, nil
}
