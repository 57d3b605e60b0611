package conformance

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
)

// outside returns the tap with the abilities of its backend, and no others.
//
// Put, Get and Ping are always there. For a backend without them they answer
// [errors.ErrUnsupported], which to dlock is the same as no method. The rest must
// be absent, because dlock acts on them before it has an answer.
func (t *tap) outside() backend.Backend {
	inspector, inspects := t.Backend.(backend.Inspector)
	watcher, watches := t.Backend.(backend.Watcher)
	_, downgrades := t.Backend.(backend.Downgrader)
	switch {
	case inspects && watches && downgrades:
		return struct {
			downgradingTap
			backend.Inspector
			backend.Watcher
		}{downgradingTap{t}, inspector, watcher}
	case inspects && watches:
		return struct {
			*tap
			backend.Inspector
			backend.Watcher
		}{t, inspector, watcher}
	case inspects && downgrades:
		return struct {
			downgradingTap
			backend.Inspector
		}{downgradingTap{t}, inspector}
	case inspects:
		return struct {
			*tap
			backend.Inspector
		}{t, inspector}
	case downgrades:
		return downgradingTap{t}
	}
	return t
}

type downgradingTap struct{ *tap }

func (t downgradingTap) Downgrade(ctx context.Context, ticket backend.Ticket) (backend.Status, error) {
	return t.doStatus(ctx, opDowngrade, "Downgrade", ticket, t.Backend.(backend.Downgrader).Downgrade)
}

func (t *tap) Put(ctx context.Context, ticket backend.Ticket, r backend.Record, keep time.Duration) (backend.Status, error) {
	recorder, ok := t.Backend.(backend.Recorder)
	if !ok {
		return backend.Unknown, errors.ErrUnsupported
	}
	t.mu.Lock()
	t.writers[ticket.ID] = ticket
	t.mu.Unlock()
	method := fmt.Sprintf("Put[%s, seq %d, keep %v]", describeRecord(r.Value, r.Token), r.Seq, keep)
	return t.doStatus(ctx, opPut, method, ticket, func(ctx context.Context, ticket backend.Ticket) (backend.Status, error) {
		return recorder.Put(ctx, ticket, r, keep)
	})
}

// putters lists the tickets that may have left a record.
func (t *tap) putters() []backend.Ticket {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.writers))
}

func (t *tap) Get(ctx context.Context, name string) (r backend.Record, err error) {
	recorder, ok := t.Backend.(backend.Recorder)
	if !ok {
		return r, errors.ErrUnsupported
	}
	err = t.roundTrip(ctx, func() (err error) {
		r, err = recorder.Get(ctx, name)
		return err
	})
	result := describeRecord(r.Value, r.Token)
	if err != nil {
		result = "error: " + err.Error()
	}
	t.trace.note(t.client, fmt.Sprintf("Get(%.32q) = %s", name, result))
	return r, err
}

func (t *tap) Ping(ctx context.Context) error {
	pinger, ok := t.Backend.(backend.Pinger)
	if !ok {
		return errors.ErrUnsupported
	}
	err := t.roundTrip(ctx, func() error { return pinger.Ping(ctx) })
	t.trace.note(t.client, fmt.Sprintf("Ping() = %v", err))
	return err
}

// roundTrip is for a call that has no ticket, and that only the network spoils.
func (t *tap) roundTrip(ctx context.Context, send func() error) error {
	if err := t.cross(ctx); err != nil {
		return err
	}
	if err := send(); err != nil {
		return err
	}
	return t.cross(ctx)
}

func describeRecord(value []byte, token int64) string {
	if token == 0 {
		return "no record"
	}
	return fmt.Sprintf("%.24q (%d bytes) with token %d", value, len(value), token)
}
