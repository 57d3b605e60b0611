package redisnode

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/internal/merge"
)

const (
	// briefTime is how long a caller may read its own reply, deaf to its context.
	briefTime = 5 * time.Millisecond
	// briefSize is a request that any socket's buffer takes at once.
	briefSize = 8 << 10
)

// A trip is one round trip to a server: runs of the script, and perhaps a WAIT.
type trip struct {
	*server
	evals    []eval
	request  request
	commands int
	sent     time.Time

	conn    *conn // while the trip has one
	written bool

	// A trip has ended when it has one of these.
	replies []any // one for each command
	err     error // of the connection or the login
}

// newTrip does no I/O. With load, the first run carries the script.
func (s *server) newTrip(evals []eval, load bool) *trip {
	t := &trip{server: s, evals: evals, commands: len(evals), sent: time.Now()}
	if t.conn = s.pool.take(t.sent); t.conn != nil {
		t.request = t.conn.out
	}
	for i, e := range evals {
		t.request = s.encode(t.request, e, load && i == 0)
	}
	if s.cfg.MinReplicas > 0 && slices.ContainsFunc(evals, eval.needsReplicas) {
		t.request = t.request.command(3).word("wait").number(int64(s.cfg.MinReplicas)).number(s.cfg.replicaTime().Milliseconds())
		t.commands++
	}
	return t
}

// hurry does what can be done in briefTime, and reports whether every command has succeeded.
func (t *trip) hurry() bool {
	if t.conn == nil || len(t.request) > briefSize {
		return false
	}
	if t.written, t.err = true, t.conn.send(t.request, t.commands, t.sent.Add(merge.Stall)); t.err == nil {
		if t.replies, t.err = t.conn.receive(t.sent.Add(briefTime)); timedOut(t.err) {
			t.err = nil
		}
	}
	return t.replies != nil && firstError(t.replies, nil) == nil
}

// finish ends the trip, from wherever hurry has left it.
func (t *trip) finish() {
	if t.lent {
		t.borrow()
		return
	}
	if t.conn == nil {
		if t.conn, t.err = dial(t.life, t.master.Options()); t.err != nil {
			return
		}
	}
	if t.replies == nil && t.err == nil {
		deadline := time.Now().Add(t.cfg.timeout())
		if !t.written {
			t.err = t.conn.send(t.request, t.commands, deadline)
		}
		if t.err == nil {
			t.replies, t.err = t.conn.receive(deadline)
		}
	}
	if t.err != nil || slices.ContainsFunc(t.replies, needsRedial) {
		t.pool.discard(t.conn)
	} else {
		t.pool.put(t.conn, t.sent)
	}
}

// borrow makes the trip through the application's client.
func (t *trip) borrow() {
	ctx, cancel := context.WithTimeout(t.life, 3*t.cfg.timeout()) // its own retries could go on for minutes
	defer cancel()
	cmds, counters := asCommands(ctx, t.request, t.commands), make([]sendCounter, len(t.evals))
	for i := range counters {
		args := cmds[i].Args()
		counters[i].text, _ = args[len(args)-1].(string)
		args[len(args)-1] = &counters[i]
	}
	client := t.client()
	if t.err = exchange(ctx, client, cmds...); client == t.master && errors.Is(t.err, redis.ErrClosed) {
		t.err = errLentClosed
	}
	for i := range counters {
		t.evals[i].resent = t.evals[i].resent || counters[i].sends.Load() > 1
	}
	for _, cmd := range cmds {
		reply, err := cmd.(*redis.Cmd).Result()
		if err != nil {
			reply = err
		}
		t.replies = append(t.replies, reply)
	}
}

// asCommands turns a request of n commands into those of go-redis.
func asCommands(ctx context.Context, r request, n int) []redis.Cmder {
	all, _ := decodeAll(r, n)
	cmds := make([]redis.Cmder, n)
	for i, words := range all {
		cmds[i] = redis.NewCmd(ctx, words.([]any)...)
	}
	return cmds
}

// A sendCounter is an argument that counts how often it is written. A lent client
// resends after a lost reply, and a Remove that ran twice finds nothing.
type sendCounter struct {
	text  string
	sends atomic.Int32
}

func (s *sendCounter) MarshalBinary() ([]byte, error) {
	s.sends.Add(1)
	return []byte(s.text), nil
}

// exchange makes one round trip through go-redis. It returns an error if the connection
// or the login failed. A command keeps the error that the server answered it with.
func exchange(ctx context.Context, client *redis.Client, cmds ...redis.Cmder) (err error) {
	if len(cmds) == 1 {
		err = client.Process(ctx, cmds[0])
	} else {
		pipe := client.Pipeline()
		_ = pipe.BatchProcess(ctx, cmds...) // only queues them
		_, err = pipe.Exec(ctx)
	}
	if _, answered := errors.AsType[redis.Error](err); answered && slices.ContainsFunc(cmds, func(c redis.Cmder) bool { return c.Err() != nil }) {
		return nil
	}
	return err
}
