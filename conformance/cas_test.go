package conformance

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/dlock/dlock/backend"
)

const never = math.MaxInt64 / 2

// A name's queue is one record. Times are the server's, in Unix nanoseconds.
type casEntry struct {
	Data    []byte // an encoded ticket
	Token   int64  // zero for the version of the record that it first appears in
	Expires int64
	TTL     time.Duration
	Revoked bool

	ticket backend.Entry
}

func encodeQueue(entries []casEntry) []byte {
	if len(entries) == 0 {
		return nil
	}
	value, _ := json.Marshal(entries) // bytes and numbers always encode
	return value
}

// A casQueue is a record as it was read, without the entries that had lapsed.
type casQueue struct {
	entries      []casEntry
	version, now int64
	lapsed       int
}

func (q *casQueue) index(id string) int {
	return slices.IndexFunc(q.entries, func(e casEntry) bool { return e.ticket.ID == id })
}

func (q *casQueue) state(id string) (backend.State, error) {
	i := q.index(id)
	if i < 0 {
		return backend.State{Status: backend.Gone}, nil
	}
	var ahead []backend.Ticket
	for _, e := range q.entries[:i] {
		ahead = append(ahead, e.ticket.Ticket)
	}
	blockers, err := q.entries[i].ticket.Blockers(ahead)
	if len(blockers) > 0 {
		return backend.State{Status: backend.Waiting}, err
	}
	state := backend.State{Status: backend.Held, Token: cmp.Or(q.entries[i].Token, q.version)}
	if q.entries[i].Revoked {
		state.Status = backend.Revoked
	}
	return state, err
}

func (c *casClient) read(ctx context.Context, name string) (*casQueue, error) {
	reply, err := c.ask(ctx, casRequest{Op: "get", Key: *c.settings.Prefix + name})
	q := &casQueue{version: reply.Version, now: reply.Now}
	var stored []casEntry
	if err == nil && reply.Value != nil {
		err = json.Unmarshal(reply.Value, &stored)
	}
	for _, e := range stored {
		e.ticket, e.Token = backend.Decode(name, e.Data), cmp.Or(e.Token, q.version)
		if e.ticket.Foreign {
			e.ticket.ID = strconv.FormatInt(e.Token, 10)
		}
		expires := e.Expires
		switch c.flaw {
		case expiresByReadersTTL:
			expires += int64(c.settings.TTL - e.TTL)
		case expiresByLongestTTL:
			expires += int64(max(0, c.settings.TTL-e.TTL))
		case readsAnyVersion:
			_ = json.Unmarshal(e.Data, &e.ticket.Ticket)
		}
		if expires <= q.now || c.flaw == dropsUnreadable && e.ticket.Foreign {
			q.lapsed++
		} else {
			q.entries = append(q.entries, e)
		}
	}
	return q, err
}

// write stores q if the record still has the given version.
func (c *casClient) write(ctx context.Context, name string, q *casQueue, version int64) (stored bool, err error) {
	r := casRequest{Op: "put", Key: *c.settings.Prefix + name, casRecord: casRecord{Value: encodeQueue(q.entries), Version: version}}
	for _, e := range q.entries {
		r.Expires = max(r.Expires, e.Expires)
	}
	switch c.flaw {
	case expiresByWritersTTL:
		r.Expires = q.now + int64(c.settings.TTL)
	case tryNeverClears, clearsBlindly, expiresByReadersTTL, expiresByLongestTTL: // these leave it to clients to clear the dead
		r.Expires = never
	}
	reply, err := c.ask(ctx, r)
	q.version = reply.Version
	return !reply.Conflict, err
}

// update reads a queue, changes it and writes it back, until no other write
// comes in between. If change reports false, nothing is written.
func (c *casClient) update(ctx context.Context, o op, name string, change func(*casQueue) bool) (*casQueue, error) {
	for conflicts := 0; ; conflicts++ {
		q, err := c.read(ctx, name)
		allDead := q.lapsed > 0 && len(q.entries) == 0
		if err != nil || !change(q) {
			return q, err
		}
		version := q.version
		if c.flaw == createsBlindly && version == 0 || c.flaw == deletesBlindly && len(q.entries) == 0 ||
			c.flaw == clearsBlindly && allDead || c.flaw == forcesInTheEnd && conflicts == 5 ||
			c.flaw == renewalForces && o == opRenew || c.flaw == downgradeForces && o == opDowngrade {
			version = anyVersion
		}
		stored, err := c.write(ctx, name, q, version)
		switch {
		case stored || err != nil, c.flaw == removalGivesUp && o == opRemove:
			return q, err
		case c.flaw == renewalGivesUp && o == opRenew:
			return new(casQueue), nil
		case c.flaw == enqueueForces && o == opEnqueue, c.flaw == removalForces && o == opRemove:
			_, err := c.write(ctx, name, q, anyVersion)
			return q, err
		}
	}
}

// confirmed is the state of a ticket whose lease was extended by a call that began at sent.
func (c *casClient) confirmed(q *casQueue, id string, sent time.Time) (backend.State, error) {
	state, err := q.state(id)
	if c.flaw == countsFromReply {
		sent = time.Now()
	}
	if state.Status != backend.Gone {
		state.Until = sent.Add(c.settings.TTL)
	}
	return state, err
}

func (c *casClient) Enqueue(ctx context.Context, t backend.Ticket, try bool) (backend.State, error) {
	sent := time.Now()
	fresh := casEntry{Data: t.Encode(), TTL: c.settings.TTL, ticket: backend.Entry{Ticket: t}}
	if c.flaw == drawsTokenEarly {
		reply, err := c.ask(ctx, casRequest{Op: "next"})
		if fresh.Token = reply.Version; err != nil {
			return backend.State{}, err
		}
	}
	var firstRead []casEntry
	var refusal error
	q, err := c.update(ctx, opEnqueue, t.Name, func(q *casQueue) bool {
		if c.flaw == tryNeverClears && try && q.lapsed > 0 {
			return false
		}
		if c.flaw == retryPrunesStale {
			q.entries = slices.DeleteFunc(q.entries, func(e casEntry) bool {
				return slices.ContainsFunc(firstRead, func(old casEntry) bool { return old.Token == e.Token && old.Expires <= q.now })
			})
			firstRead = slices.Clone(q.entries)
		}
		if q.index(t.ID) < 0 {
			if c.flaw == countsInTheQueue {
				if fresh.Token = 1; len(q.entries) > 0 {
					fresh.Token += q.entries[len(q.entries)-1].Token
				}
			}
			q.entries = append(q.entries, fresh)
		}
		own := &q.entries[q.index(t.ID)]
		if own.Expires = q.now + int64(c.settings.TTL); c.flaw == expiresSeparately {
			own.Expires = never
		}
		_, refusal = q.state(t.ID)
		return refusal == nil
	})
	if err == nil && c.flaw == expiresSeparately {
		_, err = c.Renew(ctx, []backend.Ticket{t})
	}
	if err = cmp.Or(err, refusal); err != nil {
		return backend.State{}, err
	}
	return c.confirmed(q, t.ID, sent)
}

// Wait leaves the grant to Enqueue. Until a write has cleared a lapsed entry, a
// renewal that read it earlier can still extend it.
func (c *casClient) Wait(ctx context.Context, t backend.Ticket) (backend.State, error) {
	for {
		q, err := c.read(ctx, t.Name)
		if state, _ := q.state(t.ID); err != nil || state.Status != backend.Waiting {
			return backend.State{}, err
		}
		watch := casRequest{Op: "watch", Key: *c.settings.Prefix + t.Name, casRecord: casRecord{Version: q.version, Expires: never}}
		for _, e := range q.entries {
			watch.Expires = min(watch.Expires, e.Expires)
		}
		if c.flaw == watchesFromNow {
			watch.Version = anyVersion
		}
		if _, err := c.ask(ctx, watch); err != nil {
			return backend.State{}, err
		}
	}
}

func (c *casClient) Renew(ctx context.Context, tickets []backend.Ticket) ([]backend.State, error) {
	states, byName := make([]backend.State, len(tickets)), map[string][]int{}
	for i, t := range tickets {
		byName[t.Name] = append(byName[t.Name], i)
	}
	for name, group := range byName {
		sent, seen := time.Now(), map[int]casEntry{}
		q, err := c.update(ctx, opRenew, name, func(q *casQueue) (changed bool) {
			for _, i := range group {
				if old, ok := seen[i]; ok && c.flaw == retryRevives && q.index(tickets[i].ID) < 0 {
					q.entries = slices.Insert(q.entries, 0, old)
				}
				if at := q.index(tickets[i].ID); at >= 0 {
					q.entries[at].Expires = q.now + int64(c.settings.TTL)
					seen[i], changed = q.entries[at], true
				}
			}
			return changed
		})
		if err != nil {
			return states, err
		}
		for _, i := range group {
			states[i], _ = c.confirmed(q, tickets[i].ID, sent) // Enqueue has refused a wrong number of permits
		}
	}
	return states, nil
}

func (c *casClient) Remove(ctx context.Context, t backend.Ticket) (status backend.Status, err error) {
	_, err = c.update(ctx, opRemove, t.Name, func(q *casQueue) bool {
		state, _ := q.state(t.ID)
		q.entries = slices.DeleteFunc(q.entries, func(e casEntry) bool {
			return e.ticket.ID == t.ID || c.flaw == dropsUnreadableLater && e.ticket.Foreign
		})
		status = state.Status
		return status != backend.Gone
	})
	if err != nil {
		return backend.Unknown, err
	}
	// The leak cases release one read hold of each name.
	switch {
	case t.Mode == backend.Read && c.flaw == leaksGoroutines:
		go func() { <-c.life.Done() }()
	case t.Mode == backend.Read && c.flaw == leaksConnections:
		_, err = c.dial(ctx)
	}
	return status, err
}

func (c *casClient) Downgrade(ctx context.Context, t backend.Ticket) (backend.Status, error) {
	t.Mode = backend.Read
	q, err := c.update(ctx, opDowngrade, t.Name, func(q *casQueue) bool {
		i := q.index(t.ID)
		if i >= 0 {
			q.entries[i].Data = t.Encode()
		}
		return i >= 0
	})
	state, _ := q.state(t.ID)
	return state.Status, err
}
