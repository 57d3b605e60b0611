package etcd

import (
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/etcd/internal/cluster"
	"github.com/dlock/dlock/internal/merge"
)

// peekLimit is how much of a queue comes back with a take.
const peekLimit = 32

// A take stores a ticket, unless it is there already.
type take struct {
	backend.Ticket
	dir     string
	ifEmpty bool // and unless any other key is in dir
}

type taken struct {
	lease   *cluster.Lease
	rev     int64    // the create revision; zero if the ticket was left out
	created bool     // by this take, not an earlier one
	peek    *listing // nil if a watch will show the queue
}

type takeCall = merge.Call[take, taken]

// sendTakes puts at most one ticket of a name in each transaction, because all
// that a transaction writes shares one revision, and so one place and one token.
func (s *store) sendTakes(calls []*takeCall) {
	var rounds [][]*takeCall
	seen := make(map[string]int, len(calls))
	for _, c := range calls {
		n := seen[c.Req.dir]
		seen[c.Req.dir]++
		if n == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[n] = append(rounds[n], c)
	}
	var others sync.WaitGroup
	for _, round := range rounds[1:] {
		others.Go(func() { s.sendRound(round) })
	}
	s.sendRound(rounds[0])
	others.Wait()
}

func (s *store) sendRound(calls []*takeCall) {
	l, err := s.cluster.Lease(s.cluster.Context())
	if err != nil {
		for _, c := range calls {
			c.Err = err
		}
		return
	}
	ops := make([]*pb.RequestOp, len(calls))
	for i, c := range calls {
		ops[i] = c.Req.op(l, c.Req.ifEmpty || !s.watchOf(c.Req.dir).ready())
	}
	for i, o := range s.cluster.Commit(s.cluster.Context(), ops, s.decoys) {
		if errors.Is(o.Err, rpctypes.ErrLeaseNotFound) {
			l.Retire()
		}
		calls[i].Res, calls[i].Err = calls[i].Req.read(l, o)
	}
}

// decoys returns a branch that never runs, but that etcd checks. Older servers do
// not look into the nested transaction of a take, and would let it pass the quota,
// or let a user take a lock that it cannot release.
func (s *store) decoys(takes []*pb.RequestOp) (branch []*pb.RequestOp) {
	for _, op := range takes {
		branch = append(branch, removeOp(string(op.GetRequestTxn().Success[0].GetRequestPut().Key)))
	}
	return append(branch, putOp(spareKey(s.prefix), nil, 0))
}

func (t take) op(l *cluster.Lease, peek bool) *pb.RequestOp {
	key := t.dir + t.ID
	txn := &pb.TxnRequest{
		Compare: []*pb.Compare{createdAt(key, 0)},
		Success: []*pb.RequestOp{putOp(key, t.Encode(), l.ID)},
		Failure: []*pb.RequestOp{getOp(key)},
	}
	if t.ifEmpty {
		txn.Compare[0].Key, txn.Compare[0].RangeEnd = []byte(t.dir), prefixEnd(t.dir)
	}
	if peek {
		list := listOp(t.dir, peekLimit)
		txn.Success, txn.Failure = append(txn.Success, list), append(txn.Failure, list)
	}
	return txnOp(txn)
}

func (t take) read(l *cluster.Lease, o cluster.Outcome) (taken, error) {
	if o.Err != nil {
		return taken{}, o.Err
	}
	reply := o.GetResponseTxn()
	res := taken{lease: l, created: reply.Succeeded}
	if res.created {
		res.rev = o.Rev
	}
	for _, kv := range reply.Responses[0].GetResponseRange().GetKvs() {
		if kv.Lease != l.ID { // an earlier attempt stored it, before the lease was replaced
			res.lease = new(cluster.Lease)
		}
		res.rev = kv.CreateRevision
	}
	if len(reply.Responses) > 1 {
		res.peek = newListing(t.dir, o.Rev, reply.Responses[1].GetResponseRange())
	}
	return res, nil
}
