package cluster

import (
	"context"
	"errors"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
)

const (
	// MaxOps is half of etcd's default limit for a transaction, which nested
	// operations share.
	MaxOps = 64
	// width is how many transactions one Commit keeps in flight.
	width = 8
)

// Txn sends req once. After an error that is not [Refused], it may yet be applied.
func (c *Cluster) Txn(ctx context.Context, req *pb.TxnRequest) (reply *pb.TxnResponse, err error) {
	err = c.call(ctx, func(ctx context.Context, l *link) error {
		if reply, err = l.kv.Txn(ctx, req, anySize); err == nil {
			c.noteEpoch(reply.Header)
		}
		return err
	})
	return reply, err
}

// Range reads, and tries a second link if the first turns out to be dead.
func (c *Cluster) Range(ctx context.Context, req *pb.RangeRequest) (reply *pb.RangeResponse, err error) {
	read := func(ctx context.Context, l *link) error {
		reply, err = l.kv.Range(ctx, req, anySize)
		return err
	}
	if err = c.call(ctx, read); err != nil && !Refused(err) && ctx.Err() == nil {
		err = c.call(ctx, read)
	}
	return reply, err
}

// Delete sends req once, as [Cluster.Txn] does.
func (c *Cluster) Delete(ctx context.Context, req *pb.DeleteRangeRequest) (reply *pb.DeleteRangeResponse, err error) {
	err = c.call(ctx, func(ctx context.Context, l *link) error {
		reply, err = l.kv.DeleteRange(ctx, req)
		return err
	})
	return reply, err
}

// An Outcome is the answer to one operation of a Commit.
type Outcome struct {
	*pb.ResponseOp
	Rev int64
	Err error
}

// Commit applies independent operations in as few transactions as it can, several at
// a time, and sends no more after an outage. Up to MaxOps share one transaction.
//
// Unless it is nil, otherwise gives each transaction a branch that etcd checks but
// never runs.
func (c *Cluster) Commit(ctx context.Context, ops []*pb.RequestOp, otherwise func([]*pb.RequestOp) []*pb.RequestOp) []Outcome {
	if len(ops) <= MaxOps {
		return c.commit(ctx, ops, otherwise)
	}
	outcomes := make([]Outcome, len(ops))
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(width)
	for from := 0; from < len(ops); from += MaxOps {
		chunk := ops[from:min(from+MaxOps, len(ops))]
		group.Go(func() error {
			if err := context.Cause(failed); err != nil {
				copy(outcomes[from:], slices.Repeat([]Outcome{{Err: err}}, len(chunk)))
			} else if copy(outcomes[from:], c.commit(ctx, chunk, otherwise)); !Refused(outcomes[from].Err) {
				return outcomes[from].Err
			}
			return nil
		})
	}
	_ = group.Wait() // the outcomes have the error
	return outcomes
}

// commit sends ops as one transaction. If etcd refuses it, each goes alone, so
// that a forbidden or oversized one fails only its own caller.
func (c *Cluster) commit(ctx context.Context, ops []*pb.RequestOp, otherwise func([]*pb.RequestOp) []*pb.RequestOp) []Outcome {
	req := &pb.TxnRequest{Success: ops}
	if otherwise != nil {
		req.Failure = otherwise(ops)
	}
	reply, err := c.Txn(ctx, req)
	outcomes := make([]Outcome, len(ops))
	var alone sync.WaitGroup
	for i, op := range ops {
		switch {
		case err == nil:
			outcomes[i] = Outcome{ResponseOp: reply.Responses[i], Rev: reply.Header.Revision}
		case errors.Is(err, rpctypes.ErrNoSpace):
			alone.Go(func() { outcomes[i] = c.withoutTxn(ctx, op, err) })
		case len(ops) > 1 && kindOf(err) == badRequest:
			alone.Go(func() { outcomes[i] = c.commit(ctx, ops[i:i+1], otherwise)[0] })
		default:
			outcomes[i].Err = err
		}
	}
	alone.Wait()
	return outcomes
}

// withoutTxn sends a read or a deletion as a plain request, and fails anything else
// with full. Over its quota, etcd 3.4 refuses even a transaction that stores nothing.
func (c *Cluster) withoutTxn(ctx context.Context, op *pb.RequestOp, full error) Outcome {
	switch req := op.Request.(type) {
	case *pb.RequestOp_RequestRange:
		reply, err := c.Range(ctx, req.RequestRange)
		return Outcome{&pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: reply}}, reply.GetHeader().GetRevision(), err}
	case *pb.RequestOp_RequestDeleteRange:
		reply, err := c.Delete(ctx, req.RequestDeleteRange)
		return Outcome{&pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: reply}}, reply.GetHeader().GetRevision(), err}
	}
	return Outcome{Err: full}
}
