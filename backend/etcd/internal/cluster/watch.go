package cluster

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

var errCompacted = errors.New("it fell behind a compaction")

// A stream carries all the watches of one link, because a server may allow a
// connection few streams, and every request needs one too.
type stream struct {
	rpc   pb.Watch_WatchClient
	ctx   context.Context // its cause is why the stream ended
	end   context.CancelCauseFunc
	users int // guarded by the link's mu

	// etcd takes the watch ID that it is given. grpc-proxy ignores it and counts from
	// zero, so IDs are sent in that order. sendMu also guards sending on rpc.
	sendMu sync.Mutex
	nextID int64

	mu        sync.Mutex
	receivers map[int64]func(*pb.WatchResponse) // by watch ID
}

// Watch follows the keys from key up to end, until ctx ends or something fails. It
// never resumes, and always returns an error.
//
// It calls started once every later change is sure to be reported. It calls changed,
// which must not block, from another goroutine, and perhaps before started returns.
func (c *Cluster) Watch(ctx context.Context, key, end []byte, started func() error, changed func([]*mvccpb.Event)) error {
	l, err := c.current(ctx)
	if err != nil {
		return err
	}
	s, err := c.join(l)
	if err != nil {
		return err
	}
	defer l.leave(s)

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer context.AfterFunc(s.ctx, func() { fail(context.Cause(s.ctx)) })()
	created := make(chan struct{})
	confirm := sync.OnceFunc(func() { close(created) })
	id := s.add(key, end, func(reply *pb.WatchResponse) {
		switch {
		case reply.CompactRevision != 0:
			fail(errCompacted)
		case reply.Canceled:
			fail(errors.New("etcd cancelled it: " + reply.CancelReason))
		case reply.Created:
			confirm()
		}
		if ctx.Err() == nil {
			changed(reply.Events)
		}
	})
	defer s.remove(id)

	select {
	case <-created:
		if err := started(); err != nil {
			return err
		}
	case <-time.After(c.timeout):
		return errSilent
	case <-ctx.Done():
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

// join returns the stream of l, which it opens if there is none.
func (c *Cluster) join(l *link) (*stream, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream == nil || l.stream.ctx.Err() != nil {
		s := &stream{receivers: map[int64]func(*pb.WatchResponse){}}
		s.ctx, s.end = context.WithCancelCause(c.ctx)
		slow := time.AfterFunc(c.timeout, func() { s.end(errSilent) })
		defer slow.Stop()
		var err error
		if s.rpc, err = pb.NewWatchClient(l.conn).Watch(l.context(s.ctx), anySize); err != nil {
			s.end(err)
			return nil, err
		}
		c.mu.Lock()
		if c.ctx.Err() == nil {
			c.tasks.Go(func() { s.end(s.receive()) })
		}
		c.mu.Unlock()
		l.stream = s
	}
	l.stream.users++
	return l.stream, nil
}

// leave ends s with its last watch.
func (l *link) leave(s *stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.users--; s.users == 0 {
		s.end(nil)
	}
}

// add asks for a watch. Like remove, it leaves a failure to send for receive to find.
func (s *stream) add(key, end []byte, receiver func(*pb.WatchResponse)) (id int64) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	id = s.nextID
	s.nextID++
	s.mu.Lock()
	s.receivers[id] = receiver
	s.mu.Unlock()
	create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, WatchId: id}
	_ = s.rpc.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	return id
}

func (s *stream) remove(id int64) {
	s.mu.Lock()
	delete(s.receivers, id)
	s.mu.Unlock()
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	cancel := &pb.WatchCancelRequest{WatchId: id}
	_ = s.rpc.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: cancel}})
}

// receive hands each reply to its watch, until the stream fails.
func (s *stream) receive() error {
	for {
		reply, err := s.rpc.Recv()
		if err != nil {
			return err
		}
		// A refusal does not say which watch it is for. Its usual cause is that the
		// token which the stream began with has expired, and that takes a new stream.
		if reply.Created && reply.Canceled {
			return errors.New(reply.CancelReason)
		}
		s.mu.Lock()
		receiver := s.receivers[reply.WatchId]
		s.mu.Unlock()
		if receiver != nil {
			receiver(reply)
		}
	}
}
