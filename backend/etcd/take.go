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
	alone   bool     // it was created in an empty directory
	peek    *listing // nil if it is alone, or a watch will show the queue
}

type takeCall = merge.Call[take, taken]

// sendTakes puts at most one ticket of a name in each transaction, because all
// that a transaction writes shares one revision, and so one place and one token.
func (s *store) sendTakes(calls []*takeCall) {
	if len(calls) == 1 {
		s.sendRound(calls)
		return
	}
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
	if c := calls[0]; len(calls) == 1 { // unnested, it needs no decoys
		reply, err := s.cluster.Txn(s.cluster.Context(), s.takeTxn(c.Req, l))
		c.Res, c.Err = c.Req.read(l, reply, reply.GetHeader().GetRevision(), err)
		return
	}
	ops := make([]*pb.RequestOp, len(calls))
	for i, c := range calls {
		ops[i] = txnOp(s.takeTxn(c.Req, l))
	}
	for i, o := range s.cluster.Commit(s.cluster.Context(), ops, s.decoys) {
		calls[i].Res, calls[i].Err = calls[i].Req.read(l, o.GetResponseTxn(), o.Rev, o.Err)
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

func (s *store) takeTxn(t take, l *cluster.Lease) *pb.TxnRequest {
	key := t.dir + t.ID
	txn := &pb.TxnRequest{
		Compare: []*pb.Compare{createdAt(key, 0)},
		Success: []*pb.RequestOp{putOp(key, t.Encode(), l.ID)},
		Failure: []*pb.RequestOp{getOp(key)},
	}
	// etcd walks over every key that the directory has had since the last compaction,
	// so a take that finds the name free does that only once.
	if t.ifEmpty {
		txn.Compare[0].Key, txn.Compare[0].RangeEnd = []byte(t.dir), prefixEnd(t.dir)
		txn.Failure = append(txn.Failure, listOp(t.dir, peekLimit))
	} else if !s.watchOf(t.dir).ready() {
		list := listOp(t.dir, peekLimit)
		txn.Success, txn.Failure = append(txn.Success, list), append(txn.Failure, list)
	}
	return txn
}

// read interprets etcd's answer to t, given at rev.
func (t take) read(l *cluster.Lease, reply *pb.TxnResponse, rev int64, err error) (taken, error) {
	if err != nil {
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			l.Retire()
		}
		return taken{}, err
	}
	res := taken{lease: l, created: reply.Succeeded, alone: reply.Succeeded && t.ifEmpty}
	if res.created {
		res.rev = rev
	}
	for _, kv := range reply.Responses[0].GetResponseRange().GetKvs() {
		if kv.Lease != l.ID { // an earlier attempt stored it, before the lease was replaced
			res.lease = new(cluster.Lease)
		}
		res.rev = kv.CreateRevision
	}
	if len(reply.Responses) > 1 {
		list := reply.Responses[1].GetResponseRange()
		if res.alone = res.created && len(list.Kvs) == 1; !res.alone {
			res.peek = newListing(t.dir, rev, list)
		}
	}
	return res, nil
}
