package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/dlock/dlock/backend"
)

// A directory's watch reports every hand-over to every client that waits, so its cost
// grows with their number. A writer cannot hold while any key is ahead of it. So if it
// begins far back, as its client's only waiter, it dozes: it watches one key ahead instead.
const (
	// farBack is the place from which the events cost more than setting up two watches.
	farBack = 24
	// lead is how many turns early it wakes, to have the directory's watch again in time.
	lead = 4
)

// doze returns when the writer created at rev should watch its directory again. It
// reports whether it has ended w.
func (s *store) doze(ctx context.Context, w *watch, t backend.Ticket, rev int64) (bool, error) {
	if t.Mode != backend.Write {
		return false, nil
	}
	if status, _ := w.await(ctx, t, rev, backend.Unknown); status != backend.Waiting {
		return false, nil // the caller's own wait meets the cause
	}
	ahead := s.beginDoze(w, rev)
	if ahead == nil {
		return false, nil
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.dozing, w.dir)
	}()
	return true, s.awaitDeletion(ctx, w.dir+ahead.id, ahead.rev)
}

// beginDoze returns the entry to watch, or nil. Only one waiter of a name dozes, or a
// crowd that arrives one by one would list the directory each time.
func (s *store) beginDoze(w *watch, rev int64) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	place, found := w.queue.find(rev)
	if !found || place < farBack || len(w.waiters) > 0 || s.dozing[w.dir] {
		return nil
	}
	s.dozing[w.dir] = true
	s.endWatchLocked(w, errRetired)
	return w.queue.entries[place-lead]
}

// awaitDeletion watches first and reads afterwards, as follow does. Its requests run on
// another goroutine, since opening a stream does not end with ctx.
func (s *store) awaitDeletion(ctx context.Context, key string, rev int64) error {
	watching, end := context.WithCancelCause(s.cluster.Context())
	defer end(nil)
	go func() {
		err := s.cluster.Watch(watching, end, []byte(key), nil, func(events []*mvccpb.Event) {
			if slices.ContainsFunc(events, func(ev *mvccpb.Event) bool { return ev.Type == mvccpb.DELETE }) {
				end(errRetired)
			}
		})
		var reply *pb.RangeResponse
		if err == nil {
			reply, err = s.cluster.Range(watching, &pb.RangeRequest{Key: []byte(key), KeysOnly: true})
		}
		// etcd's own mutex uses its key again, which is then behind the waiter.
		if err != nil || len(reply.Kvs) == 0 || reply.Kvs[0].CreateRevision != rev {
			end(cmp.Or(err, errRetired))
		}
	}()
	select {
	case <-watching.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := context.Cause(watching); !errors.Is(err, errRetired) {
		return fmt.Errorf("etcd: watch: %w", err)
	}
	return nil
}
